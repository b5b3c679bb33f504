/* A save replaces the last checkpoint, or else leaves it whole and leaves nothing behind. */
#include <signal.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/checkpoint/rig.h"

enum {
    NOBODY = 65534,
    DRAFT_FILES = 1, /* besides its shards: the one with their permissions */
};

static struct sv_draft *draft;
static json_t *receipts;

static void begin_save(int shards)
{
    receipts = json_array();
    assert_ok(sv_draft_open("saved", &draft));
    for (int index = 0; index < shards; index++)
        assert_ok(sample_write_shard("saved", draft, index, receipts));
}

static int commit(void)
{
    return sv_draft_commit(draft, sample_tensors(), SAMPLE_TENSORS, receipts, NULL);
}

static void abandon_save(void)
{
    sv_draft_close(draft);
    json_decref(receipts);
    assert_sample("saved", 0);
}

static void start(void)
{
    enter_scratch();
    sample_save("saved");
}

START_TEST(a_save_removes_the_last_one_and_no_other_file)
{
    static const char *const others[] = {
        "a/b/notes.txt",
        "a/b/shard-0-of-3.safetensors",
        "a/b/shard-0-of-3.1.safetensors.bak",
        "a/b/manifest.old.tmp",
        "a/b/shard-00-of-3.1.safetensors",
    };
    enter_scratch();
    uint64_t first = sample_save("a/b/");
    for (size_t i = 0; i < SV_COUNT_OF(others); i++)
        write_text(others[i], "mine");
    uint64_t second = sample_save("a/b");
    assert_sample("a/b", SV_COUNT_OF(others));
    ck_assert_int_eq(unlink("a/b/manifest.json"), 0);
    uint64_t third = sample_save("a/b");
    assert_sample("a/b", SV_COUNT_OF(others));
    ck_assert(first != second && third != first && third != second);
}
END_TEST

START_TEST(the_next_save_removes_what_a_crash_left)
{
    start();
    pid_t child = fork();
    if (child == 0) {
        begin_save(2);
        write_text("saved/manifest.5.tmp", "{");
        raise(SIGKILL);
    }
    ck_assert_int_eq(waitpid(child, NULL, 0), child);
    assert_sample("saved", DRAFT_FILES + 3);
    begin_save(0);
    assert_sample("saved", DRAFT_FILES);
    abandon_save();
}
END_TEST

START_TEST(a_child_of_a_saver_that_crashed_does_not_keep_the_folder_locked)
{
    int ends[2];
    char byte;
    start();
    ck_assert_int_eq(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
    pid_t saver = fork();
    if (saver == 0) {
        close(ends[0]);
        begin_save(2);
        if (fork() != 0)
            raise(SIGKILL);
        _exit(write(ends[1], "", 1) < 0 || read(ends[1], &byte, 1) < 0); /* until the test ends */
    }
    ck_assert_int_eq(waitpid(saver, NULL, 0), saver);
    ck_assert_int_eq(read(ends[0], &byte, 1), 1);
    begin_save(0);
    abandon_save();
    close(ends[0]);
    close(ends[1]);
}
END_TEST

START_TEST(a_second_save_at_the_same_time_is_refused)
{
    struct sv_draft *second;
    start();
    begin_save(SAMPLE_SHARDS);
    assert_fails(sv_draft_open("saved", &second), SV_EINVAL, "another save");
    assert_sample("saved", DRAFT_FILES + SAMPLE_SHARDS);
    abandon_save();
}
END_TEST

START_TEST(only_a_manifest_of_this_format_is_replaced)
{
    start();
    write_text("saved/manifest.json", "{\"name\": \"an app\"}");
    assert_fails(sv_draft_open("saved", &draft), SV_EINVAL, "another program's");
    write_text("saved/manifest.json", "words");
    assert_fails(sv_draft_open("saved", &draft), SV_EINVAL, "will not be replaced");
    write_text("saved/manifest.json", "{\"format\": \"shardvan-checkpoint\", \"version\": 2}");
    assert_fails(sv_draft_open("saved", &draft), SV_EINVAL, "newer release");
    write_text("saved/manifest.json", "{\"format\": \"shardvan-checkpoint\", \"version\": 1, \"ge");
    sample_save("saved");
    assert_sample("saved", 0);
}
END_TEST

START_TEST(shards_that_do_not_add_up_are_not_committed)
{
    start();
    begin_save(1);
    assert_fails(commit(), SV_EINVAL, "\"sgd.weight\": weights: no file holds elements 7 to 14");
    abandon_save();

    begin_save(SAMPLE_SHARDS);
    assert_fails(sv_draft_commit(draft, sample_tensors(), 1, receipts, NULL), SV_EINVAL,
                 "\"adamw.weight\": it is not among");
    const char *path = shard_path("saved", sv_draft_generation(draft), 1, SAMPLE_SHARDS);
    ck_assert_int_eq(truncate(path, 8), 0);
    assert_fails(commit(), SV_EINVAL, "is truncated");
    ck_assert_int_eq(unlink(path), 0);
    assert_fails(commit(), SV_ESYSTEM, "that all servers share");
    assert_error_says("shard-1-of-3");
    abandon_save();
}
END_TEST

/* Check writes to a file at each assertion, so none is made under a limit. */
static void limit_files(rlim_t bytes)
{
    struct rlimit limit;
    signal(SIGXFSZ, SIG_IGN);
    getrlimit(RLIMIT_FSIZE, &limit);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){ sv_min(bytes, limit.rlim_max), limit.rlim_max });
}

static int refuse(void *context, uint64_t bytes)
{
    (void)context, (void)bytes;
    return sv_fail(SV_ECANCELED, "enough");
}

START_TEST(a_full_disk_or_a_cancelled_write_leaves_the_last_checkpoint)
{
    static char data[3 << 20];
    struct sv_saved small = { "small", SV_UINT8, { 1, { 100 } }, 1, 0, { 0 } };
    struct sv_saved large = { "large", SV_UINT8, { 1, { sizeof data } }, 1, 0, { 0 } };
    struct sv_slice slices[] = { { &small, 0, { 0, 50 }, data },
                                 { &large, 0, { 0, sizeof data }, data },
                                 { &small, 0, { 50, 50 }, data } };
    const struct sv_saved *tensors = sample_tensors();
    json_t *receipt;
    start();
    begin_save(0);
    uint64_t generation = sv_draft_generation(draft);
    limit_files(100000);
    int rc = sv_shard_write("saved", generation, 0, 1, slices, 3, NULL, &receipt);
    limit_files(RLIM_INFINITY);
    assert_fails(rc, SV_ESYSTEM, "tensor \"large\": write: File too large");
    assert_error_says(shard_path("saved", generation, 0, 1));
    assert_fails(sv_shard_write("saved", generation, 0, 1, slices, 3,
                                &(struct sv_access){ .progress = refuse }, &receipt),
                 SV_ECANCELED, "enough");
    assert_fails(sv_shard_write("saved", generation, 0, 1, slices, 0,
                                &(struct sv_access){ .progress = refuse }, &receipt),
                 SV_ECANCELED, "enough");
    assert_sample("saved", DRAFT_FILES);
    abandon_save();

    begin_save(SAMPLE_SHARDS);
    limit_files(1000);
    rc = sv_draft_commit(draft, tensors, SAMPLE_TENSORS, receipts, NULL);
    limit_files(RLIM_INFINITY);
    assert_fails(rc, SV_ESYSTEM, "manifest.json: write: File too large");
    abandon_save();
}
END_TEST

START_TEST(a_folder_that_cannot_be_written_says_why)
{
    start();
    assert_fails(sv_draft_open("saved/manifest.json", &draft), SV_ESYSTEM, "Not a directory");
    assert_fails(sv_draft_open("", &draft), SV_EINVAL, "is empty");
    ck_assert(chmod(".", 0755) == 0 && chmod("saved", 0555) == 0);
    bool root = geteuid() == 0;
    ck_assert(!root || seteuid(NOBODY) == 0);
    assert_fails(sv_draft_open("saved", &draft), SV_ESYSTEM, "writing to the folder: Perm");
    assert_fails(sv_draft_open("saved/in", &draft), SV_ESYSTEM, "making the folder saved/in");
    ck_assert((!root || seteuid(0) == 0) && chmod("saved", 0755) == 0);
    assert_sample("saved", 0);
}
END_TEST

static void assert_permissions(const char *path, mode_t mode, gid_t group)
{
    struct stat status;
    ck_assert_int_eq(stat(path, &status), 0);
    ck_assert_msg((status.st_mode & ACCESSPERMS) == mode && status.st_gid == group,
                  "%s has mode %o and group %d", path, status.st_mode, (int)status.st_gid);
}

START_TEST(new_files_have_the_permissions_of_the_old_from_the_start)
{
    enter_scratch();
    umask(022);
    uint64_t old = sample_save("saved");
    gid_t group = geteuid() == 0 ? NOBODY : getegid();
    const char *strictest = shard_path("saved", old, 1, SAMPLE_SHARDS);
    ck_assert(chown(strictest, (uid_t)-1, group) == 0 && chmod(strictest, 0640) == 0);
    ck_assert_int_eq(chmod("saved/manifest.json", 0600), 0);
    begin_save(SAMPLE_SHARDS);
    for (int index = 0; index < SAMPLE_SHARDS; index++)
        assert_permissions(shard_path("saved", sv_draft_generation(draft), index, SAMPLE_SHARDS),
                           0640, group);
    assert_ok(commit());
    sv_draft_close(draft);
    json_decref(receipts);
    assert_permissions("saved/manifest.json", 0600, getegid());
}
END_TEST

int main(void)
{
    return SUITE_RUN("checkpoint saving", a_save_removes_the_last_one_and_no_other_file,
                     the_next_save_removes_what_a_crash_left,
                     a_child_of_a_saver_that_crashed_does_not_keep_the_folder_locked,
                     a_second_save_at_the_same_time_is_refused,
                     only_a_manifest_of_this_format_is_replaced,
                     shards_that_do_not_add_up_are_not_committed,
                     a_full_disk_or_a_cancelled_write_leaves_the_last_checkpoint,
                     a_folder_that_cannot_be_written_says_why,
                     new_files_have_the_permissions_of_the_old_from_the_start);
}
