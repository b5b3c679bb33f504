/* Channels: a worker's calls to servers that run the user's code, and their answers. This header is
 * for the member that owns them; <shardvan/exchange.h> has the operations on one channel.
 *
 * Messages. The two ends are alike. An end has a mailbox for each peer in each slot, and the two
 * sides of a mailbox send a message in turns: its tensors, written straight to the receiver's
 * buffers, and then one record. So each message is the credit for the next, and nothing can be
 * overwritten or overflow. A tensor that the van cannot take from its buffer, or bring to its
 * place, passes through an outgoing or an incoming area. Each peer has its own, made and registered
 * when the channel opens, so a call registers nothing.
 *
 * Commands. A call or an answer is first checked and recorded as a command. In host memory it is
 * sent at once. On a GPU, the caller's stream makes the command's copies and rings a doorbell with
 * its number, and the engine sends it then. A graph rings the same number in each replay.
 *
 * Waits on a GPU. The stream waits at its slot's doorbell, which the engine opens when every peer's
 * message is there. A kernel then makes the copies that the engine has listed. So the engine never
 * needs the GPU to release a stream, and no queue that streams share can deadlock it. Where the
 * process has other work that does need the GPU, the host waits first, and the stream never parks.
 *
 * Shared GPU memory. Where a worker can map its server's GPU memory, the worker's stream makes all
 * copies: it writes the request, and fetches the answer from the server's heap. Two processes on
 * one GPU would otherwise take turns on it for each copy.
 *
 * Failure. A peer that ends fails the channel only once something needs it, so a server that takes
 * requests one by one outlives its workers. A failure is final: it releases every wait and stream,
 * and tells the peers why. Closing then waits until each peer has released this end's memory.
 *
 * Threads. The runtime's lock guards everything, but is never held while work is put on a stream,
 * because a full stream blocks such calls until the engine has done more. */
#ifndef SV_PS_CHANNEL_CHANNEL_H
#define SV_PS_CHANNEL_CHANNEL_H

#include <shardvan/exchange.h>

#include "ps/peer/peer.h"

/* A worker's or a server's channels. These calls are made without the lock. */
struct sv_channel_table;

/* Between the member's joining and its start. The table becomes one of its modules. */
int sv_channel_table_new(const struct sv_member *member, struct sv_channel_table **table_p);

/* As sv_channel_open. */
int sv_channel_table_open(struct sv_channel_table *table, const char *name,
                          const struct sv_channel_opts *opts, struct sv_channel **channel_p);

/* Close every channel before the member leaves, and free the table afterwards. Both ignore NULL. */
void sv_channel_table_close(struct sv_channel_table *table);
void sv_channel_table_free(struct sv_channel_table *table);

#endif
