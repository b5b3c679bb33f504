/* Errors: a code, a sentence, and the ranks at fault. */
#ifndef SHARDVAN_STATUS_H
#define SHARDVAN_STATUS_H

#include <shardvan/types.h>

SV_BEGIN_DECLS

enum sv_status {
    SV_OK = 0,
    SV_EINVAL = -1,    /* an argument, a setting or a file is wrong */
    SV_ENOMEM = -2,    /* memory could not be allocated or locked */
    SV_ETIMEDOUT = -3, /* a deadline passed */
    SV_EPEERLOST = -4, /* a peer that was needed has died, left or fallen silent */
    SV_ECANCELED = -5, /* this worker or another cancelled the operation */
    SV_EMISMATCH = -6, /* members of the job disagree */
    SV_EAUTH = -7,     /* the job secret is wrong or missing */
    SV_ENODEV = -8,    /* a GPU, NIC or library that was asked for is not there */
    SV_EDEVICE = -9,   /* a CUDA, NCCL or verbs call failed */
    SV_ESYSTEM = -10,  /* a system call failed */
    SV_EAGAIN = -11,   /* not finished yet */
    SV_EVERSION = -12, /* that version of the tensor is not stored */
    SV_EPROTO = -13,   /* a peer sent something that makes no sense */
    SV_ECLOSED = -14,  /* the other end of a channel has been closed */
    SV_ENOJOB = -15,   /* the job has dropped this worker, or has lost its scheduler */
};

/* The code's own name, such as "SV_ETIMEDOUT". */
const char *sv_status_name(int status);

/* Why this thread's last failing call failed: the operation, the peer and the remedy.
 * Ownership: the text is valid until this thread's next call into the library. */
const char *sv_last_error(void);

/* The ranks of one role that this thread's last error blames, such as those a timeout was waiting
 * for. Writes at most capacity of them, and returns how many there are. */
size_t sv_last_error_ranks(enum sv_role role, int *ranks, size_t capacity);

SV_END_DECLS

#endif
