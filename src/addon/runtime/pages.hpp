// Makes a context's buffers on the CPU take memory only as they are written, where llama.cpp would clear them whole.
#pragma once

namespace addon {

// While one exists, the large CPU buffers that this thread allocates are fresh pages, which read as zero.
struct LazyPages {
    static const bool kAvailable;  // it needs a header that an installed llama.cpp does not provide

    LazyPages();
    LazyPages(const LazyPages&) = delete;
    ~LazyPages();
};

}  // namespace addon
