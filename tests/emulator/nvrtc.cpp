// Stands in for libnvrtc. Its "machine code" is a length, and then a shared library for the host.

#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <string>

namespace {

struct Program {
    std::string folder, name, code, report;
};

std::string read(const std::string& path) {
    return (std::ostringstream() << std::ifstream(path).rdbuf()).str();
}

}  // namespace

extern "C" {

int nvrtcVersion(int* major, int* minor) { return *major = 99, *minor = 0; }

int nvrtcCreateProgram(Program** out, const char* source, const char* name, int headers,
                       const char** texts, const char** names) {
    std::string folder = std::filesystem::temp_directory_path() / "emulator-XXXXXX";
    *out = new Program{mkdtemp(folder.data()), name, "", ""};
    std::ofstream(folder + "/" + name) << source;
    for (int i = 0; i < headers; i++) {
        if (strcmp(names[i], "intrinsics.cuh")) std::ofstream(folder + "/" + names[i]) << texts[i];
    }
    return 0;
}

int nvrtcCompileProgram(Program* program, int count, const char** options) {
    const std::string flags =
        " -I'" SOURCES
        "' -std=c++17 -O2 -march=native -fPIC -ffp-contract=off -fno-strict-aliasing"
        " -fsanitize=thread,alignment,bounds,shift -fsanitize-undefined-trap-on-error"
        " --param=tsan-instrument-func-entry-exit=0";
    std::string command = "cd '" + program->folder + "' && (c++ -c -x c++ " + program->name + flags;
    for (int i = 0; i < count; i++) {
        if (!strncmp(options[i], "-D", 2)) command += std::string(" ") + options[i];
    }
    command += " -o code.o && c++ -shared -Wl,-Bsymbolic code.o '" DRIVER "' -o code.so) 2>report";
    const bool failed = system(command.c_str()) != 0;
    const std::string library = read(program->folder + "/code.so");
    const size_t length = library.size();
    program->code = std::string(reinterpret_cast<const char*>(&length), sizeof length) + library;
    program->report = read(program->folder + "/report");
    return failed ? 6 : 0;
}

int nvrtcGetProgramLogSize(Program* program, size_t* bytes) {
    return *bytes = program->report.size() + 1, 0;
}
int nvrtcGetProgramLog(Program* program, char* out) {
    return strcpy(out, program->report.c_str()), 0;
}
int nvrtcGetCUBINSize(Program* program, size_t* bytes) { return *bytes = program->code.size(), 0; }
int nvrtcGetCUBIN(Program* program, char* out) {
    return program->code.copy(out, std::string::npos), 0;
}

int nvrtcDestroyProgram(Program** program) {
    std::filesystem::remove_all((*program)->folder);
    delete *program;
    return 0;
}
}
