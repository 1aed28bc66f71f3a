// Checks that an argument struct is laid out as the host packs it. runtime/structs.py writes the calls.
#pragma once
#include "base/bits.cuh"

// NVRTC has no offsetof, but its front end has this intrinsic.
#ifdef __CUDACC_RTC__
#define OFFSET_OF(Struct, field) __INTADDR__(&((Struct*)0)->field)
#else
#define OFFSET_OF(Struct, field) __builtin_offsetof(Struct, field)
#endif

#define CHECK_SIZE(Struct, bytes) static_assert(sizeof(Struct) == bytes, "the host packs another size of " #Struct)

#define CHECK_FIELD(Struct, field, Type, offset)                                                     \
  static_assert(IS_SAME<decltype(((Struct*)0)->field), Type> && OFFSET_OF(Struct, field) == offset, \
                "the host packs " #Struct "::" #field " as " #Type " at byte " #offset)
