/* Which vans of the table a transport opens, and what a van that cannot open leaves behind. */
#include <stdlib.h>

#include "tests/support/suite.h"
#include "transport/transport.h"

static struct sv_van_ops ops[SV_VAN_COUNT];
static int open_vans;
static struct sv_settings settings;
static struct sv_runtime *runtime;

static int van_open(const struct sv_van_config *config, struct sv_van **van_p)
{
    (void)config;
    *van_p = calloc(1, sizeof(**van_p));
    ck_assert_ptr_nonnull(*van_p);
    (*van_p)->ops = &ops[SV_VAN_TCP];
    open_vans++;
    return SV_OK;
}

static int van_refuse(const struct sv_van_config *config, struct sv_van **van_p)
{
    (void)config, (void)van_p;
    return sv_fail(SV_ESYSTEM, "no luck");
}

static void van_close(struct sv_van *van)
{
    open_vans--;
    free(van);
}

static bool van_idle(struct sv_van *van)
{
    (void)van;
    return false;
}

/* The rdma van uses NICs, and the host has none. */
static void set_up(enum sv_van_kind van)
{
    for (enum sv_van_kind kind = 0; kind < SV_VAN_COUNT; kind++) {
        ops[kind] = (struct sv_van_ops){ .kind = kind,
                                         .uses_nics = kind == SV_VAN_RDMA,
                                         .open = van_open,
                                         .close = van_close,
                                         .progress = van_idle };
        sv_vans.kinds[kind] = &ops[kind];
    }
    settings =
        (struct sv_settings){ .van = van, .sysfs = "/proc/self/fd", .log.level = SV_LOG_OFF };
    assert_ok(sv_runtime_open(&settings, NULL, &runtime));
}

static int open_transport(struct sv_transport **transport_p)
{
    struct sv_transport_config config = { .settings = &settings, .runtime = runtime };
    return sv_transport_open(&config, transport_p);
}

START_TEST(van_that_uses_nics_is_optional_unless_it_is_asked_for)
{
    struct sv_transport *transport;
    set_up(SV_VAN_RDMA);
    assert_fails(open_transport(&transport), SV_ENODEV, "the rdma van cannot start");
    settings.van = SV_VAN_AUTO;
    assert_ok(open_transport(&transport));
    for (enum sv_van_kind kind = 0; kind < SV_VAN_COUNT; kind++)
        ck_assert((sv_transport_address(transport, kind) == NULL) == (kind == SV_VAN_RDMA));
    sv_transport_close(transport);
    ck_assert_int_eq(open_vans, 0);
    sv_runtime_close(runtime);
}
END_TEST

START_TEST(failed_open_closes_the_other_vans_and_leaves_the_runtime_usable)
{
    struct sv_transport *transport;
    set_up(SV_VAN_AUTO);
    ops[SV_VAN_TCP].open = van_refuse;
    assert_fails(open_transport(&transport), SV_ESYSTEM, "the tcp van cannot start: no luck");
    ck_assert_int_eq(open_vans, 0);
    settings.van = SV_VAN_SHM;
    assert_ok(open_transport(&transport));
    ck_assert_int_eq(open_vans, 1);
    sv_transport_close(transport);
    sv_runtime_close(runtime);
}
END_TEST

int main(void)
{
    return SUITE_RUN("vans", van_that_uses_nics_is_optional_unless_it_is_asked_for,
                     failed_open_closes_the_other_vans_and_leaves_the_runtime_usable);
}
