// A vision encoder, through llama.cpp's mtmd: it cuts a picture into tiles, and turns each into embeddings.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "model/model.hpp"
#include "runtime/log.hpp"

struct mtmd_context;
struct mtmd_input_chunks;

namespace addon {

// A run of a picture's part of the prompt: tokens, or else the cells of one tile.
struct Piece {
    std::vector<llama_token> tokens;
    int cells = 0, positions = 0;
    int columns = 0;        // of the grid that M-RoPE lays the cells on; 0 for consecutive positions
    bool is_whole = false;  // each cell attends to all the others
};

struct Tiles {
    std::vector<Piece> pieces;
    std::shared_ptr<mtmd_input_chunks> chunks;
};

// A GGUF file's texts, and its 32-bit numbers as text. Throws if it cannot be read.
std::map<std::string, std::string> settings_of(const std::string& path);

class Projector {
public:
    static const bool kIsBuilt;  // false with a llama.cpp that lacks mtmd

    // Null when mtmd refuses, which logs the reason. `most_tokens` is 0 for the model's own limit.
    static std::shared_ptr<Projector> load(std::shared_ptr<Model> model, const std::string& path, int threads,
                                           int most_tokens);
    ~Projector();

    // `pixels` are rows of RGB bytes, or null for the pieces alone. No pieces if mtmd refuses. Any thread may call it.
    Tiles cut(uint32_t width, uint32_t height, const unsigned char* pixels) const;
    // Fills `rows`, `width` floats for each cell. False if it failed, which logs the reason, or was aborted.
    bool encode(const Tiles& tiles, size_t piece, float* rows, const std::atomic<bool>& abort);

    int width = 0;

private:
    static bool watch(ggml_tensor* node, bool is_ahead, void* self);

    const int process_ = current_process();
    std::shared_ptr<Model> model_;
    mtmd_context* context_ = nullptr;
    const std::atomic<bool>* abort_ = nullptr;
    std::optional<AssertionsThrow> checking_;  // while a tile is encoded, except when its graph computes
};

}  // namespace addon
