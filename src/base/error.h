/* Errors.
 *
 * An error is a value: a status, a text and the peers at fault. Whatever outlives a return gets one
 * as a `const struct sv_error *` argument, which is NULL for success and borrowed for the call: a
 * callback's result, or the reason to fail, close or cancel something.
 *
 * A function that fails returns a status, with `return sv_fail(...)`. The value then waits in a
 * slot of the thread, where sv_last_error reads it. The caller either returns that status too, or
 * takes the value with sv_error_caught() before it calls anything else that can fail. */
#ifndef SV_BASE_ERROR_H
#define SV_BASE_ERROR_H

#include <shardvan/status.h>
#include <stdlib.h>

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

/* These change an error in place, and return it. Their arguments may point into its own text. */
struct sv_error *sv_error_init(struct sv_error *error, int status, const char *format, ...)
    SV_PRINTF(3);
struct sv_error *sv_error_copy(struct sv_error *error, const struct sv_error *from);
struct sv_error *sv_error_append(struct sv_error *error, const char *format, ...) SV_PRINTF(2);
/* Put context and ": " before the text. */
struct sv_error *sv_error_prefix(struct sv_error *error, const char *format, ...) SV_PRINTF(2);
struct sv_error *sv_error_set_status(struct sv_error *error, int status);
struct sv_error *sv_error_blame(struct sv_error *error, sv_peer_id peer);
/* Name the blamed peers at the end of the text, as in " workers 1, 4-7 and server 0". */
struct sv_error *sv_error_append_blamed(struct sv_error *error);

/* New errors, on the stack. They last until the end of the enclosing block, which for the body of
 * an `if` or a loop is that body, even without braces. */
#define sv_error_new(...) sv_error_init(&(struct sv_error){ 0 }, __VA_ARGS__)
#define sv_error_blaming(peer, ...) sv_error_blame(sv_error_new(__VA_ARGS__), peer)
#define sv_error_clone(from) sv_error_copy(&(struct sv_error){ 0 }, from)
/* The error that a call has just returned; the second gives NULL if that call's status is SV_OK. */
#define sv_error_caught() sv_error_clone(sv_error_last())
#define sv_error_of(status) ((status) == SV_OK ? NULL : sv_error_caught())

/* Store a copy on the heap. Keeping leaves an earlier one in place, and replacing frees it. Without
 * memory the copy is a constant SV_ENOMEM, so it is NULL only if the error is. */
void sv_error_keep(const struct sv_error **kept_p, const struct sv_error *error);
void sv_error_replace(const struct sv_error **kept_p, const struct sv_error *error);
void sv_error_free(const struct sv_error *kept); /* ignores NULL */

/* The thread's slot. Only this header and error.c use it. */
struct sv_error *sv_error_last(void);
void sv_error_init_errno(struct sv_error *error, int errnum, const char *format, ...) SV_PRINTF(3);

/* The status of the error that a call has just returned. */
static inline int sv_error_status(void)
{
    int status = sv_error_last()->status;
    return status != SV_OK ? status : SV_ESYSTEM;
}

/* Return an error to the caller. NULL gives SV_OK. */
static inline int sv_fail_with(const struct sv_error *error)
{
    return error != NULL ? sv_error_copy(sv_error_last(), error)->status : SV_OK;
}

/* Until the end of the enclosing block, errors go to a slot of that block's own. So the caller can
 * clean up, or do work that is not its own, and still report the error that it had. */
#define SV_KEEP_LAST_ERROR                                                                         \
    struct sv_error own_slot;                                                                      \
    struct sv_error *outer_slot __attribute__((cleanup(sv_error_slot_restore), unused)) =          \
        sv_error_slot_divert(&own_slot)
struct sv_error *sv_error_slot_divert(struct sv_error *slot);
void sv_error_slot_restore(struct sv_error *const *outer_p);

/* Return the status of a call unless it is SV_OK. It is for functions that have nothing to undo. */
#define SV_TRY(...)                                                                                \
    do {                                                                                           \
        int tried = (__VA_ARGS__);                                                                 \
        if (tried != SV_OK)                                                                        \
            return tried;                                                                          \
    } while (0)

/* Return a new error; one with the text of errnum; and the error that a call has just
 * returned, behind a prefix or with more text at its end. They are macros so that analysers see
 * that none gives SV_OK. */
#define sv_fail(status, ...) (sv_error_init(sv_error_last(), status, __VA_ARGS__), (status))
#define sv_fail_errno(...) (sv_error_init_errno(sv_error_last(), __VA_ARGS__), sv_error_status())
#define sv_fail_within(...) (sv_error_prefix(sv_error_last(), __VA_ARGS__), sv_error_status())
#define sv_fail_adding(...) (sv_error_append(sv_error_last(), __VA_ARGS__), sv_error_status())
#define sv_fail_memory() sv_fail(SV_ENOMEM, "out of memory in %s", __func__)

/* Set *pointer_p to count zeroed items of its type, which free() takes. Gives SV_OK or SV_ENOMEM.
 */
#define sv_calloc(pointer_p, count)                                                                \
    ((*(pointer_p) = calloc(count, sizeof(__typeof__(**(pointer_p))))) != NULL ? SV_OK             \
                                                                               : sv_fail_memory())

/* The status with which a peer says that something failed, which must read as a failure here. */
static inline int sv_status_of_failure(int64_t given)
{
    return given < SV_OK && given > INT16_MIN && given != SV_EAGAIN ? (int)given : SV_EPROTO;
}

#endif
