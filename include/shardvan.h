/* shardvan: a parameter-server tensor transport. This header includes the whole API.
 *
 * Unless a call's comment says otherwise:
 * Returns:    a call that can fail returns SV_OK or an sv_status, and sets its outputs only on
 *             success. sv_last_error then says why.
 * Threads:    it may come from any thread, and from several at once.
 * Ownership:  it keeps no pointer to the strings, arrays and options that it was given. A task that
 *             it gives is the caller's, to free with sv_task_free or sv_task_finish.
 * Completion: one that gives a task only starts the work; any other has done it when it returns.
 *             Its waits for peers end with SV_ETIMEDOUT after the node's timeout_ms.
 *
 * The library never ends the process, installs no signal handler, and leaves the caller's current
 * GPU as it found it. */
#ifndef SHARDVAN_H
#define SHARDVAN_H

#include <shardvan/checkpoint.h>
#include <shardvan/clock.h>
#include <shardvan/exchange.h>
#include <shardvan/group.h>
#include <shardvan/layout.h>
#include <shardvan/memory.h>
#include <shardvan/node.h>
#include <shardvan/optimizer.h>
#include <shardvan/parse.h>
#include <shardvan/service.h>
#include <shardvan/set.h>
#include <shardvan/status.h>
#include <shardvan/store.h>
#include <shardvan/task.h>
#include <shardvan/types.h>

#endif
