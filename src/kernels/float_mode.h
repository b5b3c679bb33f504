/* Work in the default floating-point mode, whichever the caller has.
 *
 * A compiler moves arithmetic across a change of mode, so the work belongs in another file. */
#ifndef SV_KERNELS_FLOAT_MODE_H
#define SV_KERNELS_FLOAT_MODE_H

#ifdef __x86_64__
#include <xmmintrin.h>

enum {
    SV_MXCSR_DEFAULT = 0x1f80, /* nearest even, subnormals kept, no traps */
    SV_MXCSR_FLAGS = 0x3f,
};

typedef unsigned sv_float_mode;

static inline void sv_float_mode_enter(sv_float_mode *callers)
{
    *callers = _mm_getcsr();
    if ((*callers & ~SV_MXCSR_FLAGS) != SV_MXCSR_DEFAULT)
        _mm_setcsr(SV_MXCSR_DEFAULT);
}

static inline void sv_float_mode_leave(const sv_float_mode *callers)
{
    if ((*callers & ~SV_MXCSR_FLAGS) != SV_MXCSR_DEFAULT)
        _mm_setcsr(*callers);
}
#else
#include <fenv.h>

typedef fenv_t sv_float_mode;

static inline void sv_float_mode_enter(sv_float_mode *callers)
{
    fegetenv(callers);
    fesetenv(FE_DFL_ENV);
}

static inline void sv_float_mode_leave(const sv_float_mode *callers)
{
    fesetenv(callers);
}
#endif

#endif
