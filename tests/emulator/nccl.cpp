// Stands in for libnccl, with calls that do not block. Members pass files in a folder, so one that
// is lost is never noticed here, as with the real library.

#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <string>
#include <vector>

#include "machine.h"

namespace {

enum Result { SUCCESS, INVALID_ARGUMENT = 4, IN_PROGRESS = 7 };

struct Id {
    char folder[128];
};

struct Config {
    size_t size;
    unsigned magic, version;
    int blocking;
};

struct Arrival {
    std::string path;
    char* to;
    size_t bytes;
};

struct Communicator {
    std::string folder;
    int rank;
    std::map<std::string, int> counts;
    std::vector<Arrival> awaited;

    std::string next(int from, int to) {
        const std::string pair = std::to_string(from) + "-" + std::to_string(to);
        return folder + "/" + pair + "-" + std::to_string(counts[pair]++);
    }

    void send(int to, const char* bytes, size_t count) {
        const std::string path = next(rank, to);
        std::ofstream(path + ".part").write(bytes, count);
        std::filesystem::rename(path + ".part", path);
    }
};

constexpr int FLOAT32 = 7;

}  // namespace

extern "C" {

int ncclGetVersion(int* version) { return *version = 22'800, SUCCESS; }
const char* ncclGetErrorString(int) { return "an emulated error"; }
int ncclGroupStart() { return SUCCESS; }
int ncclGroupEnd() { return IN_PROGRESS; }
int ncclCommAbort(Communicator* communicator) { return delete communicator, SUCCESS; }

int ncclGetUniqueId(Id* id) {
    const std::string pattern = std::filesystem::temp_directory_path() / "nccl-XXXXXX";
    return mkdtemp(strncpy(id->folder, pattern.c_str(), 127)) ? SUCCESS : INVALID_ARGUMENT;
}

int ncclCommInitRankConfig(Communicator** out, int ranks, Id id, int rank, Config* config) {
    if (config->magic != 0xcafebeef || config->blocking) return INVALID_ARGUMENT;
    Communicator* joined = *out = new Communicator{id.folder, rank, {}, {}};
    for (int other = 0; other < ranks; other++) {
        if (other == rank) continue;
        joined->send(other, "", 0);
        joined->awaited.push_back({joined->next(other, rank), nullptr, 0});
    }
    return IN_PROGRESS;
}

int ncclSend(const char* from, size_t count, int type, int peer, Communicator* communicator,
             void*) {
    if (type != FLOAT32 || !emulator::is_allocated(from, 4 * count)) return INVALID_ARGUMENT;
    return communicator->send(peer, from, 4 * count), SUCCESS;
}

int ncclRecv(char* to, size_t count, int type, int peer, Communicator* communicator, void*) {
    if (type != FLOAT32 || !emulator::is_allocated(to, 4 * count)) return INVALID_ARGUMENT;
    communicator->awaited.push_back({communicator->next(peer, communicator->rank), to, 4 * count});
    return SUCCESS;
}

int ncclCommGetAsyncError(Communicator* communicator, int* state) {
    auto& awaited = communicator->awaited;
    for (; !awaited.empty() && std::filesystem::exists(awaited.back().path); awaited.pop_back()) {
        const auto& [path, to, bytes] = awaited.back();
        if (std::filesystem::file_size(path) != bytes) emulator::fault("a transfer's sizes differ");
        std::ifstream(path).read(to, bytes);
        std::filesystem::remove(path);
    }
    return *state = awaited.empty() ? SUCCESS : IN_PROGRESS, SUCCESS;
}
}
