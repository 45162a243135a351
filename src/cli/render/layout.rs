//! Escaping, wrapping and the two-column layout of terminal output.

use console::style;

use crate::commands::next_command::NextCommand;
use crate::util::text::wrap_lines;

/// The column at which the text after a label starts.
pub const TEXT_COLUMN: usize = 13;

/// Returns a fixed width if standard output is not a terminal.
pub fn get_terminal_width() -> usize {
    console::Term::stdout().size_checked().map_or(100, |(_, columns)| usize::from(columns).clamp(60, 160))
}

/// Escapes control characters other than newline, so that field names and server messages cannot control the terminal.
pub fn escape_control_characters(text: &str) -> String {
    text.chars()
        .flat_map(|c| if c.is_control() && c != '\n' { Vec::from_iter(c.escape_default()) } else { vec![c] })
        .collect()
}

/// Escapes all control characters, including newline.
pub fn escape_line(text: &str) -> String {
    escape_control_characters(text).replace('\n', "\\n")
}

/// Escapes and wraps text that starts at column `indent`.
pub fn wrap_text(text: &str, indent: usize) -> String {
    wrap_lines(&escape_line(text), get_terminal_width() - indent).join(&format!("\n{:indent$}", ""))
}

/// Does not wrap `text`, and keeps its newlines.
pub fn format_row(label: &str, text: &str) -> String {
    format!("  {:10} {}\n", style(label).dim(), escape_control_characters(text))
}

pub fn format_wrapped_row(label: &str, text: &str) -> String {
    format_row(label, &wrap_text(text, TEXT_COLUMN))
}

/// Keeps `command` on one line, so that it can be copied.
pub fn format_next_command(command: &NextCommand) -> String {
    format_row("next", &escape_line(&command.to_string()))
}
