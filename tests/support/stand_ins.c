/* A program that has this file opens stand-in GPUs, so that its GPU logic runs on any machine. */
#include "tests/support/fake_gpu.h"

__attribute__((constructor)) static void use_stand_ins(void)
{
    sv_gpu_backend = &fake_gpu_ops;
}
