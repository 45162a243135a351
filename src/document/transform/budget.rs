//! Limits the steps, time, stack and memory that a jq program may use for one document.
//!
//! jaq has no limits of its own, but it asks its context for the compiled program before it evaluates
//! each term. [`Context`] counts a step there. That call cannot return an error, so an exceeded limit
//! unwinds to [`Budget::run`], which also keeps jq's `try` from catching it.

use std::cell::{Cell, OnceCell};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::{Duration, Instant};

use jaq_core::data::HasLut;
use jaq_core::{DataT, Lut};
use jaq_json::{Num, Val};

use crate::util::allocator::get_thread_net_bytes;
use crate::util::cancellation::Cancellation;

const BASE_STEPS: usize = 10_000_000;
const STEPS_PER_INPUT_BYTE: usize = 100;
const BASE_MEMORY_BYTES: usize = 64 << 20;
const MEMORY_BYTES_PER_INPUT_BYTE: usize = 32;
const BASE_TIMEOUT: Duration = Duration::from_secs(10);
const TIMEOUT_NANOS_PER_INPUT_BYTE: u64 = 2_000;
/// Half the stack of a worker thread. The rest is for the callers and for dropping nested values.
pub const INLINE_STACK_BYTES: usize = 1 << 20;
/// The limit for a program that needs more. It then runs on its own thread, with twice this much stack.
pub const MAX_STACK_BYTES: usize = 32 << 20;
/// jaq drops, compares and prints values recursively.
pub const MAX_VALUE_DEPTH: usize = 500;
/// One multiplication of larger integers would take too long to interrupt.
const MAX_INTEGER_BITS: u64 = 1 << 18;
const STEPS_PER_CLOCK_READ: usize = 256;
/// A value gets at most one level deeper with each step, so this bounds the depth that goes unnoticed.
const MAX_STEPS_PER_VALUE_CHECK: usize = 4_096;

/// Why a program gave no result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interruption {
    Steps,
    Timeout,
    Stack,
    Memory,
    ValueDepth,
    IntegerSize,
    Cancelled,
    /// A panic inside jaq.
    Panic,
}

impl Interruption {
    pub fn get_message(self) -> &'static str {
        match self {
            Self::Steps => {
                "the transform exceeds its limit of 10 million steps, plus 100 for each byte of the document. \
                 Check document.transform for an infinite loop"
            }
            Self::Timeout => {
                "the transform exceeds its limit of 10 s, plus 2 s for each MB of the document. \
                 Check document.transform for an infinite loop"
            }
            Self::Stack => {
                "the transform exceeds its limit of 32 MiB of stack. Check document.transform for infinite recursion"
            }
            Self::Memory => {
                "the transform exceeds its memory limit of 64 MiB, plus 32 times the size of the document. \
                 Check document.transform for a value that grows without bound"
            }
            Self::ValueDepth => {
                "the transform builds a value that is nested deeper than the limit of 500 levels. \
                 Check document.transform for a loop that nests its input"
            }
            Self::IntegerSize => {
                "the transform multiplies integers that exceed the limit of 262,144 bits. \
                 Check document.transform for a product that grows without bound"
            }
            Self::Cancelled => "the transform was interrupted because the run is stopping",
            Self::Panic => {
                "the jq interpreter failed on this document. This is a bug in trueup, so report it with the transform"
            }
        }
    }

    /// Unwinds to [`Budget::run`]. Unlike a panic, this prints nothing.
    #[cold]
    pub fn raise(self) -> ! {
        resume_unwind(Box::new(self))
    }
}

pub struct Data;

impl DataT for Data {
    type V<'a> = Val;
    type Data<'a> = Context<'a>;
}

#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub program: &'a Lut<Data>,
    pub budget: &'a Budget<'a>,
}

impl<'a> HasLut<'a, Data> for Context<'a> {
    #[inline]
    fn lut(&self) -> &'a Lut<Data> {
        self.budget.count_step();
        self.program
    }
}

pub struct Budget<'a> {
    cancellation: &'a Cancellation,
    input_bytes: usize,
    max_memory_bytes: usize,
    max_stack_bytes: usize,
    initial_net_bytes: isize,
    initial_stack_address: usize,
    step_count: Cell<usize>,
    next_value_check_step: Cell<usize>,
    /// Set at the first clock read, which most documents never reach.
    deadline: OnceCell<Instant>,
}

impl<'a> Budget<'a> {
    /// Runs `evaluate` under the limits for a document of `input_bytes`.
    pub fn run<T>(
        input_bytes: usize,
        max_stack_bytes: usize,
        cancellation: &'a Cancellation,
        evaluate: impl FnOnce(&Self) -> T,
    ) -> Result<T, Interruption> {
        let budget = Self {
            cancellation,
            input_bytes,
            max_memory_bytes: BASE_MEMORY_BYTES + MEMORY_BYTES_PER_INPUT_BYTE * input_bytes,
            max_stack_bytes,
            initial_net_bytes: get_thread_net_bytes(),
            initial_stack_address: get_stack_address(),
            step_count: Cell::new(0),
            next_value_check_step: Cell::new(0),
            deadline: OnceCell::new(),
        };
        catch_unwind(AssertUnwindSafe(|| evaluate(&budget)))
            .map_err(|payload| payload.downcast_ref().copied().unwrap_or(Interruption::Panic))
    }

    #[inline]
    fn count_step(&self) {
        let step_count = self.step_count.get() + 1;
        self.step_count.set(step_count);
        if get_stack_address().abs_diff(self.initial_stack_address) > self.max_stack_bytes {
            Interruption::Stack.raise();
        }
        if get_thread_net_bytes().wrapping_sub(self.initial_net_bytes) > self.max_memory_bytes.cast_signed() {
            Interruption::Memory.raise();
        }
        if step_count.is_multiple_of(STEPS_PER_CLOCK_READ) {
            self.check_progress();
        }
    }

    #[cold]
    fn check_progress(&self) {
        let now = Instant::now();
        let timeout =
            BASE_TIMEOUT + Duration::from_nanos(TIMEOUT_NANOS_PER_INPUT_BYTE * self.input_bytes as u64);
        if self.cancellation.get_reason().is_some() {
            Interruption::Cancelled.raise();
        } else if self.step_count.get() > BASE_STEPS + STEPS_PER_INPUT_BYTE * self.input_bytes {
            Interruption::Steps.raise();
        } else if now > *self.deadline.get_or_init(|| now + timeout) {
            Interruption::Timeout.raise();
        }
    }

    /// Multiplication is the one operator whose result can be far larger than its operands.
    pub fn check_product(&self, left: &Val, right: &Val) {
        let count_bits = |number: &Num| if let Num::BigInt(integer) = number { integer.bits() } else { 0 };
        match (left, right) {
            (Val::Num(left), Val::Num(right)) if count_bits(left) + count_bits(right) > MAX_INTEGER_BITS => {
                Interruption::IntegerSize.raise()
            }
            (Val::TStr(text) | Val::BStr(text), Val::Num(count))
            | (Val::Num(count), Val::TStr(text) | Val::BStr(text)) => {
                let repeat_count = match count {
                    Num::Int(count) => usize::try_from(*count).unwrap_or_default(),
                    Num::BigInt(count) if **count > 0.into() => {
                        usize::try_from(&**count).unwrap_or(usize::MAX)
                    }
                    _ => 0,
                };
                if text.len().saturating_mul(repeat_count) > self.max_memory_bytes {
                    Interruption::Memory.raise();
                }
            }
            _ => {}
        }
    }

    /// Limits the depth of `value`, and the size that it would have if it shared no nodes.
    /// Returns its number of nodes.
    pub fn check_value(&self, value: &Val) -> usize {
        let (mut node_count, mut text_bytes) = (0, 0);
        self.measure_value(value, 0, &mut node_count, &mut text_bytes);
        node_count
    }

    /// Like [`Self::check_value`], for each iteration of a loop: larger values are checked less often.
    pub fn check_loop_state(&self, value: &Val) {
        if self.step_count.get() >= self.next_value_check_step.get() {
            let node_count = self.check_value(value);
            self.next_value_check_step.set(self.step_count.get() + node_count.min(MAX_STEPS_PER_VALUE_CHECK));
        }
    }

    fn measure_value(&self, value: &Val, depth: usize, node_count: &mut usize, text_bytes: &mut usize) {
        *node_count += 1;
        if depth > MAX_VALUE_DEPTH {
            Interruption::ValueDepth.raise();
        }
        let measure_child = |child| self.measure_value(child, depth + 1, node_count, text_bytes);
        match value {
            Val::TStr(text) | Val::BStr(text) => *text_bytes += text.len(),
            Val::Arr(elements) => elements.iter().for_each(measure_child),
            Val::Obj(members) => members.iter().flat_map(|(key, value)| [key, value]).for_each(measure_child),
            _ => {}
        }
        if *node_count * size_of::<Val>() + *text_bytes > self.max_memory_bytes {
            Interruption::Memory.raise();
        }
    }
}

#[inline(always)]
fn get_stack_address() -> usize {
    let marker = 0_u8;
    (&raw const marker).addr()
}
