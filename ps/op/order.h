/* The order among a worker's flights: one waits for the earlier ones that write memory which it
 * uses, or that read memory which it writes. A group's barrier fits the same rule, since it counts
 * as a write to an address of the group's, and each of the group's collectives as a read of it.
 *
 * The node lists the reads and the writes of its flights. A write replaces the earlier ones that it
 * covers, since whatever waits for it waits for those too, and a read likewise replaces the reads
 * that its flight waits for. So a long queue on one buffer costs a constant for each flight. What a
 * cancelled flight has listed in the place of others stays until its own wait ends.

 *
 * Most tasks run alone, and their flights do not wait for each other. Such a task is listed only if
 * another starts before it has ended. */
#ifndef SV_PS_OP_ORDER_H
#define SV_PS_OP_ORDER_H

#include "ps/node/worker.h"

/* Put the flights of a task that has just started behind those that they must wait for. One for
 * which there is no memory fails. */
void sv_ordering_begin(struct sv_task *task);

/* NULL waits for nothing. The flight is woken when this becomes false. */
bool sv_ordering_waits(const struct sv_ordering *ordering);

/* The flight has finished with its buffers. If it has failed, so do those that read its output. */
void sv_ordering_end(struct sv_flight *flight);

/* The oldest flight in the chain of those that hold this one up, or else the flight itself. */
const struct sv_flight *sv_ordering_blocker(const struct sv_flight *flight);

#endif
