/* The records of saves and loads.
 *
 * CHECKPOINT is a request from the first worker, for one server's share. PROGRESS has no body. A
 * server sends it to every worker while its share advances, since all of them wait for that. The
 * first worker sends it to a server while its own file work advances, and the server passes it on.
 */
#ifndef SV_PS_CHECKPOINT_RECORDS_H
#define SV_PS_CHECKPOINT_RECORDS_H

#include "ps/store/records.h"

enum sv_checkpoint_action {
    SV_CHECKPOINT_SAVE,  /* write a shard; the answer's payload is its receipt, as JSON */
    SV_CHECKPOINT_STAGE, /* read these tensors into memory of their own */
    SV_CHECKPOINT_ADOPT, /* put what was staged in place */
    SV_CHECKPOINT_DROP,  /* forget what was staged, as any other action does too */
    SV_CHECKPOINT_CHECK, /* read and check these saved tensors, and keep nothing */
};

#define SV_NO_BLOCK UINT32_MAX

/* A tensor that the server has blocks of; or with SV_NO_BLOCK a set, for its version alone. A
 * check has only first_block, saved_elements and name_offset. */
struct sv_checkpoint_entry {
    uint64_t sequence, version;
    struct sv_shape shape;
    struct sv_progress progress;
    uint32_t first_block;
    uint32_t has_state;             /* in the checkpoint */
    uint64_t first, saved_elements; /* where it begins in the saved tensor, and that one's size */
    uint64_t name_offset;           /* of the saved tensor's name, in the record's strings */
};

/* Strings follow the entries, each with its zero byte; the first is the folder's path. A server
 * runs these requests one at a time, in order. */
struct sv_checkpoint_record {
    uint64_t request_id, generation;
    uint32_t action, entry_count;
    uint32_t window, windows; /* which call of how many this is; see sv_windows */
    uint64_t report_ms;       /* how often the server sends a PROGRESS while it advances */
    struct sv_checkpoint_entry entries[];
};

#endif
