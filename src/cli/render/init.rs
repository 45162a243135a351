//! The output of `init`: a summary of each job file, or the jobs themselves if no file was written.

use std::path::Path;

use console::{style, truncate_str};
use itertools::Itertools;

use super::layout::{
    TEXT_COLUMN, escape_line, format_next_command, format_row, format_wrapped_row, get_terminal_width,
    wrap_text,
};
use crate::commands::init::job_files::{DraftedJob, InitResult, JobTodo};
use crate::report::units::format_count;

pub fn render_drafts(InitResult { jobs, notes }: &InitResult, is_import: bool) -> String {
    let import_notes = notes.iter().filter(|_| is_import);
    if jobs.iter().all(|job| job.path.is_none()) {
        // Standard output must contain only TOML.
        import_notes.for_each(|note| tracing::warn!("{note}"));
        return jobs.iter().map(|job| &job.text).join("\n");
    }
    let format_note = |note: &String| {
        format!("{} {}\n", style("not imported:").yellow().bold(), wrap_text(note, TEXT_COLUMN + 1))
    };
    let trial_notes = (!is_import).then_some(&notes[..]);
    jobs.iter().map(|job| render_job(job, trial_notes)).chain(import_notes.map(format_note)).join("\n")
}

/// `trial_notes` is `None` for an imported job.
fn render_job(job: &DraftedJob, trial_notes: Option<&[String]>) -> String {
    let action = escape_line(&format!("wrote {}", job.path.as_deref().unwrap_or(Path::new("")).display()));
    let headline = match job.todos.len() as u64 {
        0 => style(action).green(),
        count => style(format!("{action}, with {} to resolve", format_count(count, "TODO"))).yellow(),
    };
    let mut text = format!("{}: {}\n", job.name, headline.bold());
    if let Some(notes) = trial_notes {
        let labels = ["inferred"].into_iter().chain(std::iter::repeat(""));
        for (label, (key, value)) in labels.zip(&job.inferred) {
            let assignment = escape_line(&format!("{key} = {value}"));
            text += &format_row(label, &truncate_str(&assignment, get_terminal_width() - TEXT_COLUMN, "…"));
        }
        text.extend(notes.iter().map(|note| format_wrapped_row("trial", note)));
    }
    for JobTodo { key, text: todo } in &job.todos {
        let todo = wrap_text(&format!("{key}: {todo}"), TEXT_COLUMN);
        text += &format!("  {:10} {todo}\n", style("todo").yellow());
    }
    if !job.variables.is_empty() {
        text += &format_wrapped_row("needs", &format!("{} in the environment", job.variables.join(" and ")));
    }
    text.extend(job.next_command.iter().map(format_next_command));
    text
}
