/* libsodium's sealed boxes, in which a job's secret crosses PyTorch's store. */
#include <sodium.h>

#include "python/native/native.h"

namespace
{

const unsigned char *bytes_of(const nb::bytes &text)
{
    return static_cast<const unsigned char *>(text.data());
}

void start_sodium()
{
    if (sodium_init() < 0)
        raise_own(SV_ESYSTEM, "libsodium cannot start");
}

struct KeyPair {
    unsigned char public_key[crypto_box_PUBLICKEYBYTES], secret_key[crypto_box_SECRETKEYBYTES];

    KeyPair()
    {
        start_sodium();
        crypto_box_keypair(public_key, secret_key);
    }
    KeyPair(const KeyPair &) = delete;
    ~KeyPair()
    {
        sodium_memzero(secret_key, sizeof(secret_key));
    }

    nb::bytes unseal(const nb::bytes &box) const
    {
        std::vector<unsigned char> text(box.size());
        if (box.size() < crypto_box_SEALBYTES ||
            crypto_box_seal_open(text.data(), bytes_of(box), box.size(), public_key, secret_key) !=
                0)
            raise_own(SV_EAUTH, "the job's secret was not sealed to this worker's key; does "
                                "another process have its rank, or write to PyTorch's store?");
        return nb::bytes(text.data(), box.size() - crypto_box_SEALBYTES);
    }
};

nb::bytes seal(const nb::bytes &text, const nb::bytes &public_key)
{
    start_sodium();
    std::vector<unsigned char> box(text.size() + crypto_box_SEALBYTES);
    if (public_key.size() != crypto_box_PUBLICKEYBYTES ||
        crypto_box_seal(box.data(), bytes_of(text), text.size(), bytes_of(public_key)) != 0)
        raise_own(SV_EAUTH, "a worker's public key in PyTorch's store is not valid");
    return nb::bytes(box.data(), box.size());
}

} // namespace

void bind_sealing(nb::module_ &module)
{
    nb::class_<KeyPair>(module, "KeyPair")
        .def(nb::init<>())
        .def_prop_ro(
            "public_key",
            [](const KeyPair &self) { return nb::bytes(self.public_key, sizeof(self.public_key)); })
        .def("unseal", &KeyPair::unseal);
    module.def("seal", seal);
}
