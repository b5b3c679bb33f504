/* The state that the calls of one save or load share. */
#include "ps/checkpoint/windows.h"

#include <stdlib.h>
#include <string.h>

#include "src/base/error.h"

int sv_windows_open(int count, struct sv_windows **windows_p)
{
    if (count < 1 || count > SV_MAX_WINDOWS)
        return sv_fail(SV_EINVAL, "there are %d windows, not 1 to %d", count, SV_MAX_WINDOWS);
    struct sv_windows *windows;
    SV_TRY(sv_calloc(&windows, 1));
    windows->count = (uint32_t)count;
    *windows_p = sv_windows_hold(windows);
    return SV_OK;
}

struct sv_windows *sv_windows_hold(struct sv_windows *windows)
{
    atomic_fetch_add(&windows->holders, 1);
    return windows;
}

int sv_windows_add_tensor(struct sv_windows *windows, const struct sv_saved *tensor)
{
    char *name = strdup(tensor->name);
    struct sv_saved *added = name != NULL ? sv_buffer_grow(&windows->saved, sizeof(*added)) : NULL;
    if (added == NULL) {
        free(name);
        return sv_fail_memory();
    }
    *added = *tensor;
    added->name = name;
    return SV_OK;
}

static void close_folder(struct sv_windows *windows)
{
    sv_draft_close(windows->draft);
    sv_checkpoint_close(windows->checkpoint);
    windows->draft = NULL;
    windows->checkpoint = NULL;
}

void sv_windows_advance(struct sv_windows *windows, int status)
{
    windows->index = status == SV_OK ? windows->index + 1 : windows->count;
    if (windows->index == windows->count)
        close_folder(windows);
}

void sv_windows_close(struct sv_windows *windows)
{
    if (windows == NULL || atomic_fetch_sub(&windows->holders, 1) > 1)
        return;
    close_folder(windows);
    const struct sv_saved *saved = (const void *)sv_buffer_data(&windows->saved);
    for (size_t i = 0; i < sv_buffer_bytes(&windows->saved) / sizeof(*saved); i++)
        free((char *)saved[i].name);
    sv_buffer_free(&windows->saved);
    json_decref(windows->receipts);
    free(windows);
}
