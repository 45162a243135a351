//! The global allocator, which counts each thread's bytes so that a transform's memory can be limited.

use std::alloc::{GlobalAlloc, Layout};
use std::cell::Cell;

use mimalloc::MiMalloc;

thread_local! {
    static NET_BYTES: Cell<isize> = const { Cell::new(0) };
}

#[cfg(test)]
#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

/// mimalloc, with a counter for each thread.
pub struct CountingAllocator;

/// The bytes that this thread has allocated, less those that it has freed. Only the difference
/// between two calls has a meaning.
#[inline]
pub fn get_thread_net_bytes() -> isize {
    NET_BYTES.get()
}

#[inline]
fn add_bytes(byte_count: isize) {
    NET_BYTES.set(NET_BYTES.get().wrapping_add(byte_count));
}

// SAFETY: Each method passes its arguments to mimalloc unchanged. The counter has a constant
// initializer and no destructor, so an access to it neither allocates nor panics.
unsafe impl GlobalAlloc for CountingAllocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        add_bytes(layout.size().cast_signed());
        unsafe { MiMalloc.alloc(layout) }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        add_bytes(layout.size().cast_signed());
        unsafe { MiMalloc.alloc_zeroed(layout) }
    }

    #[inline]
    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        add_bytes(new_size.cast_signed() - layout.size().cast_signed());
        unsafe { MiMalloc.realloc(pointer, layout, new_size) }
    }

    #[inline]
    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        add_bytes(-layout.size().cast_signed());
        unsafe { MiMalloc.dealloc(pointer, layout) }
    }
}
