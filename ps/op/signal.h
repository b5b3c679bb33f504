/* What the node's engine and its channels ask of the streams that wait for tasks. */
#ifndef SV_PS_OP_SIGNAL_H
#define SV_PS_OP_SIGNAL_H

#include "ps/node/worker.h"

/* Whether a task or a team of the node may still need a CUDA call from this process. */
bool sv_node_needs_gpu(struct sv_node *node);

/* Cancel the tasks that streams have waited for in vain for the node's timeout. */
bool sv_signals_poll(struct sv_node *node);

#endif
