/* shardvan: a parameter-server tensor transport. This header includes the whole API.
 *
 * Every call that can fail returns SV_OK or an sv_status, and sets its outputs only on success.
 * Calls may come from any thread unless their comment says otherwise. The library never ends the
 * process, installs no signal handler, and leaves the caller's current GPU as it found it. */
#ifndef SHARDVAN_H
#define SHARDVAN_H

#include <shardvan/checkpoint.h>
#include <shardvan/exchange.h>
#include <shardvan/group.h>
#include <shardvan/layout.h>
#include <shardvan/memory.h>
#include <shardvan/node.h>
#include <shardvan/optimizer.h>
#include <shardvan/service.h>
#include <shardvan/set.h>
#include <shardvan/status.h>
#include <shardvan/store.h>
#include <shardvan/task.h>
#include <shardvan/types.h>

#endif
