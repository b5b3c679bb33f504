/* What lasts from one call of a save or load to the next. A call without windows is the only
 * window of its own. */
#ifndef SV_PS_CHECKPOINT_WINDOWS_H
#define SV_PS_CHECKPOINT_WINDOWS_H

#include <shardvan/checkpoint.h>
#include <stdatomic.h>

#include "ps/checkpoint/checkpoint.h"
#include "src/base/buffer.h"

struct sv_windows {
    atomic_int holders; /* the caller, and a call that is running */
    /* The rest belongs to the running call's thread. */
    uint32_t count, index; /* index is that of the current window; count once they have ended */
    bool loads;
    /* Only on the first worker. */
    struct sv_draft *draft;
    json_t *receipts;                 /* of the shards written so far */
    struct sv_buffer saved;           /* an sv_saved for each tensor so far, which owns its name */
    struct sv_checkpoint *checkpoint; /* that is being loaded */
};

static inline bool sv_windows_at_last(const struct sv_windows *windows)
{
    return windows->index + 1 == windows->count;
}

/* Returns the windows. sv_windows_close gives up the hold. */
struct sv_windows *sv_windows_hold(struct sv_windows *windows);

/* Add a copy to the tensors that the manifest will list. */
int sv_windows_add_tensor(struct sv_windows *windows, const struct sv_saved *tensor);

/* Go on to the next window. After the last one, or a failure, this closes the folder. */
void sv_windows_advance(struct sv_windows *windows, int status);

#endif
