/* Round trips with ZeroMQ over loopback TCP, with no copy that it can spare: a message borrows the
 * buffer that it is sent from, and is read where ZeroMQ has received it. */
#include <errno.h>
#include <unistd.h>
#include <zmq.h>

#include "bench/peers/pair.h"

static void *dealer;
static zmq_msg_t received;

/* The buffer is next written after the reply, so nobody need be told that it is free. */
static void send_out(const struct pair *pair)
{
    zmq_msg_t message;
    work_require(zmq_msg_init_data(&message, pair->out, pair->out_bytes, NULL, NULL) == 0 &&
                     TEMP_FAILURE_RETRY(zmq_msg_send(&message, dealer, 0)) >= 0,
                 "zmq_msg_send");
}

static const char *receive_in(const struct pair *pair)
{
    work_require(TEMP_FAILURE_RETRY(zmq_msg_recv(&received, dealer, 0)) >= 0, "zmq_msg_recv");
    errno = EMSGSIZE;
    work_require(zmq_msg_size(&received) == pair->in_bytes, "zmq_msg_recv");
    return zmq_msg_data(&received);
}

static void connect_ends(const struct pair *pair)
{
    char endpoint[64] = "";
    size_t size = sizeof endpoint;
    if (pair->serves) {
        work_require(zmq_bind(dealer, "tcp://127.0.0.1:*") == 0 &&
                         zmq_getsockopt(dealer, ZMQ_LAST_ENDPOINT, endpoint, &size) == 0,
                     "zmq_bind");
        pair_tell(pair, endpoint, sizeof endpoint);
    } else {
        pair_hear(pair, endpoint, sizeof endpoint);
        work_require(zmq_connect(dealer, endpoint) == 0, "zmq_connect");
    }
}

int main(int argc, char **argv)
{
    static const struct pair_ops ops = { pair_tell, pair_hear, send_out, receive_in, NULL, NULL };
    struct pair pair = pair_parse(argc, argv, NULL);
    pair_fork(&pair);
    void *context = zmq_ctx_new();
    dealer = context != NULL ? zmq_socket(context, ZMQ_DEALER) : NULL;
    work_require(dealer != NULL && zmq_msg_init(&received) == 0, "zmq_socket");
    connect_ends(&pair);
    int status = pair_run(&pair, &ops);
    zmq_msg_close(&received);
    zmq_close(dealer);
    zmq_ctx_term(context);
    return status;
}
