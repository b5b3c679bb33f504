/* Scripts for members_run: the edges and the failures of GPU channels. */
#ifndef SV_TESTS_CHANNEL_GPU_FAULTS_H
#define SV_TESTS_CHANNEL_GPU_FAULTS_H

#include "tests/channel/gpu_member.h"

/* For one worker and one server. */
void call_on_a_busy_slot(struct member *member);
void send_less_than_a_place_holds(struct member *member);
void offer_host_pointers(struct member *member);
void answer_more_than_a_place_holds(struct member *member);
void cancel_at_each_end(struct member *member);
void answer_and_close_at_once(struct member *member);
void close_ahead_of_the_stream(struct member *member);
void close_with_an_answer_that_nobody_asks_for(struct member *member);
void use_the_store_beside_a_channel(struct member *member);

/* Likewise, in a job with this timeout. */
#define UNANSWERED_TIMEOUT_MS 2000
void leave_calls_unanswered(struct member *member);

/* For one worker and two servers. */
void kill_servers(struct member *member);
void kill_a_bystander(struct member *member);

/* For two workers and one server. */
void lose_workers(struct member *member);
void close_before_another_is_answered(struct member *member);

#endif
