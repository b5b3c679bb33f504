/* The checks of the NVIDIA driver, the GPUs and NCCL. */
#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "cli/doctor/child.h"
#include "cli/doctor/doctor.h"
#include "src/device/nccl.h"

static const char driver_remedy[] =
    "check that nvidia-smi lists the GPUs, with a driver as new as this build's CUDA, and that "
    "CUDA_VISIBLE_DEVICES hides none; a container needs `--gpus all`";

bool sv_doctor_tries_gpu(const struct sv_doctor *doctor, int gpu)
{
    int wanted = doctor->settings.gpu;
    return gpu < doctor->gpus.count && (wanted == SV_UNSET || wanted == gpu);
}

static int list_gpus(void *data)
{
    struct sv_doctor_gpus *gpus = data;
    int rc = SV_OK;
    for (struct sv_gpu *gpu; gpus->count < SV_DOCTOR_MAX_GPUS; gpus->count++) {
        rc = sv_gpu_open(gpus->count, &gpu);
        if (rc != SV_OK)
            break;
        memcpy(gpus->bus_ids[gpus->count], gpu->bus_id, sizeof gpu->bus_id);
    }
    return rc == SV_ENODEV && gpus->count > 0 ? SV_OK : rc;
}

/* Returns false, and leaves version alone, if the kernel has no such module. */
static bool read_module_version(const char *sysfs, char *version, int room)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/module/nvidia/version", sysfs);
    FILE *file = fopen(path, "re");
    if (file == NULL)
        return false;
    bool found = fgets(version, room, file) != NULL;
    version[strcspn(version, "\n")] = '\0';
    fclose(file);
    return found;
}

static void check_driver(struct sv_doctor *doctor)
{
    char version[64] = "of unknown version";
    bool loaded = read_module_version(doctor->settings.sysfs, version, sizeof version);
    int rc = sv_child_call(list_gpus, &doctor->gpus, sizeof doctor->gpus, 2 * doctor->patience_ms);
    if (rc == SV_OK)
        sv_doctor_note(doctor, "driver", "", SV_VERDICT_OK, NULL, "NVIDIA driver %s", version);
    else if (rc != SV_ENODEV)
        sv_doctor_note(doctor, "driver", "", SV_VERDICT_FAILURE,
                       "look for Xid errors in dmesg, and reload the driver or restart the host",
                       "listing the GPUs: %s", sv_last_error());
    else if (loaded)
        sv_doctor_note(doctor, "driver", "", SV_VERDICT_WARNING, driver_remedy,
                       "NVIDIA driver %s is loaded, but: %s", version, sv_last_error());
    else
        sv_doctor_note(doctor, "driver", "", SV_VERDICT_ABSENT,
                       "host memory needs none; for GPUs, install NVIDIA's driver",
                       "no GPU can be used: %s", sv_last_error());
}

static void note_gpus(struct sv_doctor *doctor)
{
    char subject[32];
    for (int gpu = 0; gpu < doctor->gpus.count; gpu++) {
        snprintf(subject, sizeof subject, "GPU %d", gpu);
        sv_doctor_note(doctor, "gpu", subject, SV_VERDICT_OK, NULL, "at %s",
                       doctor->gpus.bus_ids[gpu]);
    }
    int wanted = doctor->settings.gpu;
    if (wanted == SV_UNSET || wanted < doctor->gpus.count)
        return;
    snprintf(subject, sizeof subject, "GPU %d", wanted);
    sv_doctor_note(doctor, "gpu", subject, SV_VERDICT_FAILURE,
                   "change or unset SHARDVAN_GPU, which counts the GPUs of CUDA_VISIBLE_DEVICES "
                   "from 0",
                   "SHARDVAN_GPU asks for it, but this process sees %d", doctor->gpus.count);
}

static int load_nccl(void *version_p)
{
    struct sv_nccl *nccl;
    int rc = sv_nccl_open(NULL, &nccl);
    return rc == SV_OK ? sv_gpu_backend->nccl->version(nccl, version_p) : rc;
}

static void check_nccl(struct sv_doctor *doctor)
{
    static const enum sv_verdict without[] = { [SV_SWITCH_AUTO] = SV_VERDICT_WARNING,
                                               [SV_SWITCH_ON] = SV_VERDICT_FAILURE,
                                               [SV_SWITCH_OFF] = SV_VERDICT_ABSENT };
    int version = 0;
    if (sv_child_call(load_nccl, &version, sizeof version, 2 * doctor->patience_ms) == SV_OK)
        sv_doctor_note(doctor, "nccl", "", SV_VERDICT_OK, NULL, "NCCL %d.%d.%d", version / 10000,
                       version / 100 % 100, version % 100);
    else
        sv_doctor_note(doctor, "nccl", "",
                       doctor->gpus.count > 0 ? without[doctor->settings.local_reduce]
                                              : SV_VERDICT_ABSENT,
                       "only reducing among a host's GPUs needs it: install NCCL 2.14 or later",
                       "%s", sv_last_error());
}

void sv_doctor_check_gpus(struct sv_doctor *doctor)
{
    check_driver(doctor);
    note_gpus(doctor);
    check_nccl(doctor);
}
