/* The control protocol: one JSON object in each ZeroMQ message, told apart by "type".
 *
 * A member's request has an "id", and gets one "reply" with that id and either results or "error".
 *     join     version, role, rank, workers, servers, attach, host, pid, heartbeat_ms, card -> rank
 *     barrier  number, arrival, cause -> epoch
 *     put      key, value
 *     get      key -> value
 *     unset    key
 *     claim    kind, name, definition, spec, set, ranks, bytes, spread, stored
 *              -> claim, first_server
 *     find     kind and name, or claim -> claim, first_server, set, name, spec
 *     list     set, after -> tensors (each as from find), after, more
 *     delete   claim -> last                   whether no other worker has yet to delete it
 *     failed                                   its program has; there is no reply
 *     leave
 * Join, barrier, get and find may have to wait. "expire" (id, after_ms) asks for their reply now:
 * an error that says who is missing. "ping" is answered by "pong". Unasked, there come:
 *     welcome  heartbeat_ms                    the join is accepted
 *     roster   world, job_workers, barriers, epoch, and the cards of workers and servers
 *     gone     peer, in_order, how
 *     recover  peer, cause, epoch              it waits at a barrier that begins at least that one
 *     epoch    epoch, and peer and card if it begins with that one's return
 *     vacant   stores, failed                  before the "gone" of the job's last worker
 *     deleted  claim                           by all its workers
 *     end      in_order, how                   the scheduler serves this member no longer
 * Anyone with the secret may ask for "status" (version -> scheduler). A "world" and a "member" for
 * each come before the reply. The members get a "question" (for), and each sends a "report" (for)
 * at once and another with its report, which the asker gets with "from" as in "member".
 * Users' text and values travel as base64, since they need not be UTF-8. The "version" of join and
 * the form of an error stay the same in every release. */
#ifndef SV_PS_CONTROL_WIRE_H
#define SV_PS_CONTROL_WIRE_H

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>

#define SV_WIRE_VERSION 4
#define SV_WIRE_MAX_BYTES (1 << 20) /* of a request */

/* Bytes or text as a JSON value. NULL if memory is short. */
json_t *sv_wire_from_bytes(const void *data, size_t bytes);
json_t *sv_wire_from_text(const char *text);

/* And back, with a zero byte after them; free the result. NULL, and an error, on failure. */
char *sv_wire_to_bytes(const json_t *value, size_t *bytes_p);

/* How many bytes that would give, if the value is well formed. */
size_t sv_wire_bytes(const json_t *value);

/* The last error as a JSON value, and back. The second returns its status. */
json_t *sv_wire_from_error(void);
int sv_wire_to_error(const json_t *value);

/* A message's field; 0 or "" if it has none. */
json_int_t sv_wire_int(const json_t *message, const char *field);
const char *sv_wire_string(const json_t *message, const char *field);
bool sv_wire_is(const json_t *message, const char *type);

/* Takes message, which may be NULL. Returns its text to free, or NULL if memory is short. */
char *sv_wire_dump(json_t *message);

#endif
