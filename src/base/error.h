/* Making errors. Each thread has a last error, like errno; an operation that fails on one thread
 * and is reported on another carries a copy. */
#ifndef SV_BASE_ERROR_H
#define SV_BASE_ERROR_H

#include <shardvan/status.h>

#include "src/base/peer.h"

#define SV_PRINTF(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))
#define SV_ERROR_TEXT_BYTES 2048
#define SV_ERROR_MAX_BLAMED 1024

struct sv_error {
    int status;
    uint32_t blamed_count;
    char text[SV_ERROR_TEXT_BYTES];
    sv_peer_id blamed[SV_ERROR_MAX_BLAMED];
};

/* Set the last error, blaming nobody. Arguments may point into the last error's own text. */
void sv_error_set(int status, const char *format, ...) SV_PRINTF(2);

/* The same, with ": " and the text of errnum appended. The status is SV_ENOMEM or SV_ESYSTEM. */
void sv_error_set_errno(int errnum, const char *format, ...) SV_PRINTF(2);

/* Put context and ": " before the last error's text, keeping its status and blame. */
void sv_error_prefix(const char *format, ...) SV_PRINTF(1);

/* Add to the end of the last error's text. */
void sv_error_append(const char *format, ...) SV_PRINTF(1);

/* Add a peer to those that the last error blames. */
void sv_error_blame(sv_peer_id peer);

/* Name the blamed peers at the end of the text, as in " workers 1, 4-7 and server 0". */
void sv_error_append_blamed(void);

/* This thread's last error. Assign to it or from it to move an error between threads. */
struct sv_error *sv_error_last(void);

/* Assignment that copies only what is in use. */
void sv_error_copy(struct sv_error *to, const struct sv_error *from);

/* Keep the last error in *kept_p, to be freed with free(), unless one is kept there already. With
 * no memory for it, nothing is kept, and sv_error_raise says so. */
void sv_error_keep(struct sv_error **kept_p);

/* Make a kept error the last error, and return its status. */
int sv_error_raise(const struct sv_error *kept);

/* The last error's status, for a caller that knows that there is one. */
static inline int sv_error_status(void)
{
    int status = sv_error_last()->status;
    return status != SV_OK ? status : SV_ESYSTEM;
}

/* The status with which a peer says that something failed, which must read as a failure here. */
static inline int sv_status_of_failure(int64_t given)
{
    return given < SV_OK && given > INT16_MIN && given != SV_EAGAIN ? (int)given : SV_EPROTO;
}

/* As above, for `return sv_fail(...)`. Macros, so that analysers see that none gives SV_OK. */
#define sv_fail(status, ...) (sv_error_set(status, __VA_ARGS__), (status))
#define sv_fail_errno(errnum, ...) (sv_error_set_errno(errnum, __VA_ARGS__), sv_error_status())
#define sv_fail_within(...) (sv_error_prefix(__VA_ARGS__), sv_error_status())
#define sv_fail_memory() sv_fail(SV_ENOMEM, "out of memory in %s", __func__)

#endif
