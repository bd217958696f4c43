// Uses fewer threads while the machine is busy.
//
// The threads of a step wait for each other, so one that has lost its core stalls the rest. Waiting threads spin,
// and so a step's processor time, over its duration, is the number of cores that it really had.
#pragma once

namespace addon {

class Governor {
public:
    struct Clocks {
        double wall, thread, process;  // seconds
        long pages_read;
        static Clocks now();
    };

    // How many of the wanted threads a step that starts at `wall` should have.
    int allow(int wanted, double wall);
    void observe(int threads, const Clocks& start, const Clocks& end);

private:
    static constexpr int kUnlimited = 1 << 20;

    // Steps that are not yet judged. `asked` is the time that their threads would have had on cores of their own.
    struct Window {
        double wall, thread, process, asked;
    } window_{};
    double last_share_ = 1, last_end_ = 0;
    int limit_ = kUnlimited;
    double patience_ = 0, retry_at_ = 0;  // how long a lower limit is kept, and until when
    bool on_trial_ = false;               // the limit has just been raised
};

}  // namespace addon
