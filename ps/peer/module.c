/* A member's modules, and passing events to them. */
#include "ps/peer/internal.h"

void sv_module_add(const struct sv_member *member, struct sv_module *module,
                   const struct sv_module_ops *ops)
{
    module->ops = ops;
    LL_APPEND(member->peers->modules, module);
}

void sv_modules_tell(const struct sv_member *member, const struct sv_event *event)
{
    struct sv_module *module;
    LL_FOREACH(member->peers->modules, module)
        if (module->ops->hear != NULL)
            module->ops->hear(module, event);
}

void sv_peer_announce(const struct sv_peer *peer, enum sv_event_kind kind,
                      const struct sv_error *why)
{
    sv_modules_tell(peer->member, &(struct sv_event){ .kind = kind, .peer = peer->id, .why = why });
}

bool sv_member_needs_gpu(const struct sv_member *member)
{
    struct sv_module *module = member->peers->modules;
    while (module != NULL && (module->ops->needs_gpu == NULL || !module->ops->needs_gpu(module)))
        module = module->next;
    return module != NULL;
}

/* While one stream is parked, no work that needs the engine's CUDA calls can have begun. */
bool sv_member_may_park(const struct sv_member *member, bool has_stayed_parked)
{
    return !sv_process_serves_on_gpu() && !sv_runtime_has_gpu_demand(member->runtime) &&
           (has_stayed_parked || !sv_member_needs_gpu(member));
}

void sv_member_count_duty(const struct sv_member *member, int change)
{
    member->peers->duties += change;
    sv_assert(member->peers->duties >= 0);
}

bool sv_member_is_on_duty(const struct sv_member *member)
{
    return member->peers->duties > 0;
}
