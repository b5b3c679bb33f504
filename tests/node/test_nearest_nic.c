/* A worker sends through the NIC nearest to its configured GPU. Needs two Soft-RoCE NICs, which a
 * made-up sysfs puts beside GPUs whose bus ids come from stand-ins for the CUDA runtime. */
#include <cuda_runtime_api.h>
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tests/support/fake_gpu.h"
#include "tests/support/trial.h"

enum {
    BYTES = 4 << 20,
    MAX_PACKET_BYTES = 4096,
};

/* GPUs 0 and 3 differ only in their domain. */
static const char *const bus_ids[] = { "0000:1B:00.0", "0000:2B:00.0", "000A:2B:00.0",
                                       "000A:1B:00.0" };

cudaError_t __wrap_cudaGetDeviceCount(int *count);
cudaError_t __wrap_cudaGetDevice(int *index);
cudaError_t __wrap_cudaDeviceGetPCIBusId(char *text, int bytes, int index);

cudaError_t __wrap_cudaGetDeviceCount(int *count)
{
    *count = SV_COUNT_OF(bus_ids);
    return cudaSuccess;
}

cudaError_t __wrap_cudaGetDevice(int *index)
{
    *index = 0;
    return cudaSuccess;
}

cudaError_t __wrap_cudaDeviceGetPCIBusId(char *text, int bytes, int index)
{
    snprintf(text, (size_t)bytes, "%s", bus_ids[index]);
    return cudaSuccess;
}

/* The library finds the bus id; the memory is the fake GPU's. */
static int open_gpu(int index, struct sv_gpu **gpu_p)
{
    struct sv_gpu *real;
    int status = sv_cuda_ops.open(index, &real);
    if (status != SV_OK)
        return status;
    *gpu_p = fake_gpu_open(index);
    memcpy((*gpu_p)->bus_id, real->bus_id, sizeof(real->bus_id));
    real->ops->close(real);
    return SV_OK;
}

/* Paths are relative to the made-up sysfs, which is the working directory. */
static void make_parents(char *path)
{
    for (char *slash = strchr(path, '/'); slash != NULL; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        mkdir(path, 0700);
        *slash = '/';
    }
}

static void add_file(const char *folder, const char *name, const char *text)
{
    char path[256];
    snprintf(path, sizeof(path), "%s/%s", folder, name);
    make_parents(path);
    FILE *file = fopen(path, "w");
    ck_assert(file != NULL && fprintf(file, "%s\n", text) > 0 && fclose(file) == 0);
}

static void add_link(const char *folder, const char *name, const char *target)
{
    char path[256], *absolute = realpath(target, NULL);
    snprintf(path, sizeof(path), "%s/%s", folder, name);
    make_parents(path);
    ck_assert(absolute != NULL && symlink(absolute, path) == 0);
    free(absolute);
}

/* A function below a port of the domain's one switch; a NIC if it has a name. */
static void add_device(const char *domain, int port, const char *bus, const char *nic)
{
    char bdf[16], folder[160], class_folder[192];
    snprintf(bdf, sizeof(bdf), "%s:%s:00.0", domain, bus);
    snprintf(folder, sizeof(folder), "devices/pci%s:00/%s:00:01.0/%s:01:00.0/%s:02:%02x.0/%s",
             domain, domain, domain, domain, port, bdf);
    add_file(folder, "class", nic != NULL ? "0x020700" : "0x030200");
    add_file(folder, "vendor", nic != NULL ? "0x15b3" : "0x10de");
    add_file(folder, "numa_node", "0");
    add_link("bus/pci/devices", bdf, folder);
    if (nic == NULL)
        return;
    snprintf(class_folder, sizeof(class_folder), "%s/infiniband/%s", folder, nic);
    add_link(class_folder, "device", folder);
    add_link("class/infiniband", nic, class_folder);
    add_file(class_folder, "ports/1/state", "4: ACTIVE");
    add_file(class_folder, "ports/1/rate", "400 Gb/sec (4X NDR)");
    add_file(class_folder, "ports/1/link_layer", "Ethernet");
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *place)
{
    (void)status, (void)type, (void)place;
    return remove(path);
}

/* -1 if there is no such NIC. */
static long sent_packets(const char *nic)
{
    char path[128], text[32];
    snprintf(path, sizeof(path), "/sys/class/infiniband/%s/ports/1/hw_counters/sent_pkts", nic);
    usleep(50000); /* the kernel caches a reading for 10 ms */
    FILE *file = fopen(path, "r");
    if (file == NULL)
        return -1;
    long count = fgets(text, sizeof(text), file) != NULL ? strtol(text, NULL, 10) : -1;
    fclose(file);
    return count;
}

static int worker_gpu;

static void configure(struct sv_node_opts *opts, enum sv_role role, int rank)
{
    (void)rank;
    if (role == SV_ROLE_SERVER)
        opts->nic = "rxe0";
    else
        opts->gpu = worker_gpu;
}

static void push_and_pull(struct worker *worker)
{
    struct trial trial = { .axes = 1, .shape = { BYTES / 4 }, .memory = TRIAL_GPU_SHARED };
    trials_run(worker, &trial, 1);
}

static long packets_of_rxe1_with_gpu(int gpu)
{
    long before = sent_packets("rxe1");
    worker_gpu = gpu;
    job_run((struct job_plan){ .workers = 1,
                               .servers = 1,
                               .worker_gpus = true,
                               .local_reduce = "off",
                               .configure = configure },
            push_and_pull);
    return sent_packets("rxe1") - before;
}

START_TEST(gpu_3_in_another_domain_sends_through_its_own_nic_while_gpu_0_is_current)
{
    char root[] = "/tmp/shardvan-sysfs-XXXXXX";
    ck_assert(mkdtemp(root) != NULL && chdir(root) == 0);
    const char *const domains[] = { "0000", "000a" }, *const nics[] = { "rxe0", "rxe1" };
    for (int i = 0; i < 2; i++) {
        add_device(domains[i], 0, "1b", NULL);
        add_device(domains[i], 1, "2b", NULL);
        add_device(domains[i], 2, "3b", nics[i]);
    }
    setenv("SHARDVAN_SYSFS", root, 1);
    ck_assert_int_eq(packets_of_rxe1_with_gpu(0), 0);
    ck_assert_int_ge(packets_of_rxe1_with_gpu(3), BYTES / MAX_PACKET_BYTES);
    ck_assert_int_eq(nftw(root, remove_entry, 16, FTW_DEPTH | FTW_PHYS), 0);
}
END_TEST

int main(void)
{
    if (sent_packets("rxe0") < 0 || sent_packets("rxe1") < 0)
        return suite_skip("it needs the Soft-RoCE NICs of scripts/rdma-vm --nics 2");
    job_van = "rdma";
    sv_gpu_backend = &(struct sv_gpu_ops){ .open = open_gpu };
    return SUITE_RUN("nearest_nic",
                     gpu_3_in_another_domain_sends_through_its_own_nic_while_gpu_0_is_current);
}
