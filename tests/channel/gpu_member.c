/* The members of a GPU test: starting them, their memory, and a watch on each scene. */
#include "tests/channel/gpu_member.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum {
    SCENE_LIMIT_S = 25,
    GUEST_SLOWNESS = 8,
};

/* Set before the job forks. */
static struct {
    struct job_plan plan;
    bool (*has_gpu)(enum sv_role role, int rank);
    void (*script)(struct member *member);
    _Atomic int *started;
    uint64_t begun_ns;
} job;

static struct member self;
static char hang_report[200];

static void report_hang(int signal_number)
{
    (void)signal_number;
    (void)!write(STDERR_FILENO, hang_report, strlen(hang_report));
    sleep(1); /* the others say where they are too */
    _exit(EXIT_FAILURE);
}

void member_begin(struct member *member, const char *scene)
{
    snprintf(hang_report, sizeof(hang_report), "%s %d hangs in: %s\n", sv_role_name(member->role),
             member->rank, scene);
    signal(SIGALRM, report_hang);
    alarm(SCENE_LIMIT_S * (strcmp(job_van, "rdma") == 0 ? GUEST_SLOWNESS : 1));
    if (member_works(member) && member->rank == 0) {
        printf("%6.2f s  %s\n", (double)(sv_now_ns() - job.begun_ns) / SV_NS_PER_S, scene);
        fflush(stdout);
    }
}

/* Contexts start before anyone joins, so that this counts against no timeout. */
static void configure(struct sv_node_opts *opts, enum sv_role role, int rank)
{
    self = (struct member){
        .role = role, .rank = rank, .workers = job.plan.workers, .servers = job.plan.servers
    };
    member_begin(&self, "joining");
    if (job.has_gpu == NULL || job.has_gpu(role, rank)) {
        opts->gpu = 0;
        self.memory = SV_MEMORY_GPU;
        self.rig = rig_open();
        must(self.rig.ops->stream_open(self.rig.gpu, &self.stream));
    }
    rig_meet(job.started, self.workers + self.servers);
}

static void play(struct job_pids *pids)
{
    self.pids = pids;
    job.script(&self);
    member_begin(&self, "leaving");
    if (self.memory == SV_MEMORY_GPU) {
        self.rig.ops->stream_close(self.rig.gpu, self.stream);
        rig_close(&self.rig);
    }
}

static void work(struct worker *worker)
{
    self.node = worker->node;
    play(worker->pids);
}

static void serve(struct server *server)
{
    self.server = server->server;
    play(server->pids);
}

void members_run(struct job_plan plan, bool (*has_gpu)(enum sv_role role, int rank),
                 void (*script)(struct member *member))
{
    plan.configure = configure;
    plan.serve = serve;
    job.plan = plan;
    job.has_gpu = has_gpu;
    job.script = script;
    job.begun_ns = sv_now_ns();
    job.started =
        mmap(NULL, sizeof(*job.started), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    ck_assert_ptr_ne(job.started, MAP_FAILED);
    fflush(stdout);
    job_run(plan, work);
    munmap(job.started, sizeof(*job.started));
}

void member_meet(struct member *member)
{
    job_meet(member, member->workers + member->servers);
}

int member_open(struct member *member, const char *name, struct sv_channel_opts opts,
                struct sv_channel **channel_p)
{
    opts.memory = member->memory;
    return member_works(member) ? sv_channel_open(member->node, name, &opts, channel_p)
                                : sv_server_channel_open(member->server, name, &opts, channel_p);
}

void *member_alloc(struct member *member, bool shared, uint64_t bytes)
{
    void *data = NULL;
    if (shared && member_works(member))
        must(sv_alloc(member->node, member->memory, bytes, &data));
    else if (shared)
        must(sv_server_alloc(member->server, member->memory, bytes, &data));
    else if (member->memory == SV_MEMORY_GPU)
        must(member->rig.ops->alloc(member->rig.gpu, bytes, &data));
    else
        data = malloc(bytes);
    ck_assert_ptr_nonnull(data);
    return data;
}

void member_free(struct member *member, bool shared, void *data)
{
    if (shared && member_works(member))
        must(sv_free(member->node, data));
    else if (shared)
        must(sv_server_free(member->server, data));
    else if (member->memory == SV_MEMORY_GPU)
        member->rig.ops->free(member->rig.gpu, data);
    else
        free(data);
}

void *member_alloc_image(struct member *member, uint64_t bytes)
{
    return member->memory == SV_MEMORY_GPU ? rig_pinned(&member->rig, bytes)
                                           : member_alloc(member, false, bytes);
}

void member_free_image(struct member *member, void *data)
{
    if (member->memory == SV_MEMORY_GPU)
        rig_free_pinned(&member->rig, data);
    else
        free(data);
}

void member_copy(struct member *member, void *stream, void *to, const void *from, uint64_t bytes)
{
    const struct sv_gpu_copy copy = { .to = to, .from = from, .run_bytes = bytes, .rows = 1 };
    if (bytes > 0 && member->memory == SV_MEMORY_GPU)
        must(member->rig.ops->copy(member->rig.gpu, stream, &copy));
    else if (bytes > 0)
        memcpy(to, from, bytes);
}

void member_sync(struct member *member, void *stream)
{
    if (member->memory == SV_MEMORY_GPU)
        must(member->rig.ops->stream_sync(member->rig.gpu, stream));
}
