/* Choosing among this host's network interfaces. */
#ifndef SV_PS_CONTROL_INTERFACE_H
#define SV_PS_CONTROL_INTERFACE_H

#include "ps/control/address.h"

/* Replace *address, which is this host's on the way to the scheduler, by the best that the setting
 * `interface` allows. If it allows none, the error lists what the host has. */
int sv_interface_choose(const struct sv_settings *settings, struct sv_address *address);

#endif
