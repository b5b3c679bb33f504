/* The scheduler of two workers and a server, with no ZeroMQ connections under it. Each line of an
 * input is a digit that names a connection, and then its request; with none, it hangs up. */
#include <poll.h>
#include <semaphore.h>
#include <zmq.h>

#include "ps/control/scheduler/scheduler.h"
#include "ps/control/wire/wire.h"
#include "tests/fuzz/fuzz.h"

enum {
    CONNECTIONS = 10,
    FIRST_FD = 1000
};

static struct play {
    const uint8_t *at, *end;
    const char *line; /* until the scheduler has taken it */
    size_t bytes;
    uint8_t lives[CONNECTIONS]; /* ZeroMQ names no two connections alike */
    int connection;
    bool refused;
} play;
static sem_t played;

int __wrap_sv_socket_listen(struct sv_socket *socket, const struct sv_settings *settings,
                            const struct sv_address *address, unsigned *port_p);
void __wrap_sv_socket_close(struct sv_socket *socket);
void __wrap_sv_socket_wait(struct sv_socket *socket, int wake_fd, uint64_t timeout_ns);
enum sv_socket_event __wrap_sv_socket_event(struct sv_socket *socket, int *fd_p);
int __wrap_zmq_recv(void *socket, void *data, size_t room, int flags);
int __wrap_zmq_msg_recv(zmq_msg_t *frame, void *socket, int flags);
int __wrap_zmq_msg_get(const zmq_msg_t *frame, int property);
int __wrap_zmq_send(void *socket, const void *data, size_t bytes, int flags);

int __wrap_sv_socket_listen(struct sv_socket *socket, const struct sv_settings *settings,
                            const struct sv_address *address, unsigned *port_p)
{
    (void)socket, (void)settings, (void)address;
    *port_p = 1;
    return SV_OK;
}

void __wrap_sv_socket_close(struct sv_socket *socket)
{
    (void)socket;
}

void __wrap_sv_socket_wait(struct sv_socket *socket, int wake_fd, uint64_t timeout_ns)
{
    (void)socket, (void)timeout_ns;
    play.line = fuzz_line(&play.at, play.end, &play.bytes);
    if (play.line != NULL) {
        play.connection = play.bytes > 0 ? (uint8_t)(play.line[0] - '0') % CONNECTIONS : 0;
        return;
    }
    sem_post(&played);
    poll(&(struct pollfd){ .fd = wake_fd, .events = POLLIN }, 1, -1);
}

enum sv_socket_event __wrap_sv_socket_event(struct sv_socket *socket, int *fd_p)
{
    (void)socket;
    if (play.line == NULL || play.bytes > 1)
        return SV_SOCKET_QUIET;
    play.line = NULL;
    play.lives[play.connection]++;
    *fd_p = FIRST_FD + play.connection;
    return SV_SOCKET_CLOSED;
}

int __wrap_zmq_recv(void *socket, void *data, size_t room, int flags)
{
    (void)socket, (void)room, (void)flags;
    uint8_t route[] = { (uint8_t)play.connection, play.lives[play.connection] };
    memcpy(data, route, sizeof(route));
    return play.line != NULL ? (int)sizeof(route) : -1;
}

int __wrap_zmq_msg_recv(zmq_msg_t *frame, void *socket, int flags)
{
    (void)socket, (void)flags;
    fuzz_assert(zmq_msg_init_size(frame, play.bytes - 1) == 0);
    memcpy(zmq_msg_data(frame), play.line + 1, play.bytes - 1);
    play.line = NULL;
    return (int)play.bytes - 1;
}

int __wrap_zmq_msg_get(const zmq_msg_t *frame, int property)
{
    (void)frame, (void)property;
    return FIRST_FD + play.connection;
}

int __wrap_zmq_send(void *socket, const void *data, size_t bytes, int flags)
{
    (void)socket, (void)flags;
    play.refused |= memmem(data, bytes, "\"error\"", strlen("\"error\"")) != NULL;
    return (int)bytes;
}

bool fuzz_one(const uint8_t *data, size_t bytes)
{
    play = (struct play){ .at = data, .end = data + bytes };
    sem_init(&played, 0, 0);
    struct sv_node_opts opts = SV_NODE_OPTS_INIT;
    opts.scheduler = "127.0.0.1:1";
    opts.log = "error";
    opts.workers = 2;
    opts.servers = 1;
    struct sv_scheduler *scheduler;
    fuzz_assert(sv_scheduler_open(&opts, &scheduler) == SV_OK);
    while (sem_wait(&played) != 0)
        continue;
    sv_scheduler_close(scheduler);
    sem_destroy(&played);
    return !play.refused;
}

static void join(struct sv_buffer *input, int connection, enum sv_role role, int rank,
                 const char *attach)
{
    fuzz_print(input,
               "%d{'type':'join','id':1,'version':%d,'role':%d,'rank':%d,'workers':2,'servers':1,"
               "'attach':'%s','host':'aA==','pid':7,'heartbeat_ms':20000,'card':{}}\n",
               connection, SV_WIRE_VERSION, role, rank, attach);
}

static void form(struct sv_buffer *input)
{
    join(input, 0, SV_ROLE_WORKER, 0, "");
    join(input, 1, SV_ROLE_WORKER, SV_UNSET, "");
    join(input, 2, SV_ROLE_SERVER, 0, "");
}

static void claim(struct sv_buffer *input, int connection, int kind, const char *name, int set)
{
    fuzz_print(input,
               "%d{'type':'claim','id':3,'kind':%d,'name':'%s','definition':'ZA==','spec':'cw==',"
               "'set':%d,'bytes':64,'spread':1,'ranks':''}\n",
               connection, kind, name, set);
}

void fuzz_write_seeds(void)
{
    struct sv_buffer input = { 0 };
    form(&input);
    fuzz_print(&input, "0{'type':'get','id':2,'key':'aw=='}\n"
                       "1{'type':'put','id':2,'key':'aw==','value':'dg=='}\n"
                       "1{'type':'find','id':4,'kind':0,'name':'dA=='}\n");
    claim(&input, 0, 1, "cw==", 0);
    claim(&input, 0, 0, "dA==", 1);
    claim(&input, 1, 0, "dA==", 1);
    fuzz_print(&input, "1{'type':'list','id':5,'set':1,'after':0}\n2{'type':'ping'}\n"
                       "0{'type':'leave','id':6}\n1{'type':'leave','id':6}\n2\n");
    fuzz_seed("names", FUZZ_TAKEN, &input);

    form(&input);
    claim(&input, 0, 1, "cw==", 0);
    claim(&input, 0, 0, "dA==", 1);
    fuzz_print(&input, "0{'type':'delete','id':4,'claim':1}\n");
    claim(&input, 0, 1, "cw==", 0);
    fuzz_print(&input, "1{'type':'find_id','id':2,'claim':2}\n"
                       "1{'type':'delete','id':3,'claim':1}\n"
                       "1{'type':'unset','id':4,'key':'aw=='}\n");
    fuzz_seed("deletes", FUZZ_TAKEN, &input);

    form(&input);
    fuzz_print(&input, "0{'type':'barrier','id':2,'number':1,'arrival':0}\n"
                       "1{'type':'barrier','id':2,'number':1,'arrival':0}\n1\n"
                       "0{'type':'barrier','id':3,'number':2,'arrival':2}\n");
    join(&input, 1, SV_ROLE_WORKER, 1, "");
    fuzz_print(&input, "1{'type':'barrier','id':2,'number':2,'arrival':2}\n");
    fuzz_seed("rejoin", FUZZ_TAKEN, &input);

    join(&input, 3, SV_ROLE_WORKER, 1, "Zw==");
    form(&input);
    join(&input, 4, SV_ROLE_WORKER, 0, "Zw==");
    fuzz_print(&input,
               "3{'type':'barrier','id':2,'number':1}\n4{'type':'barrier','id':2,'number':1}"
               "\n3\n4{'type':'leave','id':3}\n");
    fuzz_print(&input,
               "5{'type':'status','id':1,'version':%d}\n"
               "0{'type':'report','for':'AgUAAAAAAAAAAAAAAAAAAA==','report':{}}\n",
               SV_WIRE_VERSION);
    fuzz_seed("attach", FUZZ_TAKEN, &input);

    join(&input, 5, SV_ROLE_WORKER, 1, "");
    fuzz_print(&input, "5{'type':'expire','id':1,'after_ms':9}\n");
    form(&input);
    fuzz_print(&input, "0{'type':'get','id':2,'key':'aw=='}\n0{'type':'expire','id':2}\n"
                       "1{'type':'barrier','id':2,'number':1}\n1{'type':'expire','id':2}\n");
    fuzz_seed("expire", FUZZ_REFUSED, &input);
}
