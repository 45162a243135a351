use trueup::util::allocator::CountingAllocator;

/// mimalloc, with a byte counter that enforces the memory limit of transforms.
/// Scan pages of several MiB are allocated on one thread and freed on another. The system allocator would
/// map new memory for each of them.
#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

fn main() -> std::process::ExitCode {
    trueup::cli::main()
}
