/* A van with no peer, in place of shm, and a heap whose every allocation the sanitizer guards.
 *
 * What is sent goes nowhere, reads and writes touch the local side alone, and mapping a key gives
 * new memory of just its size. */
#ifndef SV_TESTS_FUZZ_STAND_IN_VAN_H
#define SV_TESTS_FUZZ_STAND_IN_VAN_H

#include "transport/internal.h"

/* For the transport that opens next. */
void stand_in_van_choose(bool maps);

/* A link that this peer has opened, and that is up. */
struct sv_link *stand_in_van_accept(struct sv_transport *transport, sv_peer_id peer);

#endif
