/* Values as people write them, read as the library reads its own settings. White space around a
 * value and its case do not matter. what names the value in an error, which is SV_EINVAL and says
 * what is allowed. */
#ifndef SHARDVAN_PARSE_H
#define SHARDVAN_PARSE_H

#include <shardvan/types.h>

SV_BEGIN_DECLS

#define SV_LONGEST_MS (UINT64_C(1) << 40) /* 35 years, which stands for no deadline */
#define SV_DEFAULT_TIMEOUT_MS 120000      /* where neither an option nor SHARDVAN_TIMEOUT is set */

/* A time, such as "30" or "0.5" seconds, "250ms", "5m", "1h30m" or "inf". It is rounded up to a
 * millisecond, and is at most SV_LONGEST_MS. */
int sv_parse_seconds(const char *what, const char *text, uint64_t *ms_p);

/* Bytes, such as "4096", "64k", "1.5G", "16MB" or "16 MiB". All units are powers of 1024. */
int sv_parse_size(const char *what, const char *text, uint64_t *bytes_p);

/* The CUDA index in "3" or "cuda:3"; SV_UNSET for "cuda", and SV_NO_GPU for "cpu". */
int sv_parse_device(const char *what, const char *text, int *gpu_p);

/* The index of text among names, which end with NULL. The usual other words for a name count as
 * it: "true" and "1" for "on", "warning" for "warn", and so on. */
int sv_parse_choice(const char *what, const char *text, const char *const *names, int *index_p);

/* Name the variables in which the innermost of torchrun, mpirun and srun has given this process its
 * rank and the count of ranks. Returns 0, and names none, if no launcher has set both. */
int sv_launcher_variables(const char **rank_p, const char **count_p);

SV_END_DECLS

#endif
