//! Results as JSON or as tables. A table is drawn from the JSON, so the two cannot disagree.

use std::io::{self, Write};

use anyhow::{Context, Result};
use comfy_table::{Table, presets::NOTHING};
use serde_json::Value;

use crate::size;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Format {
    Table,
    Json,
}

impl Format {
    /// Prints `value` for scripts, or `text` for people.
    pub(crate) fn print(self, value: &Value, text: &str) -> Result<()> {
        let text = match self {
            Self::Json => &format!("{value:#}"),
            Self::Table => text,
        };
        let mut stdout = io::stdout().lock();
        match writeln!(stdout, "{text}").and_then(|()| stdout.flush()) {
            // The reader has had enough, as `head` does. The command itself has succeeded.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
            result => result.context("cannot write the output"),
        }
    }

    /// One object, a line to each key.
    pub(crate) fn object(self, value: &Value) -> Result<()> {
        self.print(value, &fields(value, &[]))
    }

    /// An array of objects. The table has only the given keys.
    pub(crate) fn list(self, rows: Vec<Value>, columns: &[&str]) -> Result<()> {
        let text = table(&rows, columns);
        self.print(&Value::Array(rows), &text)
    }
}

pub(crate) fn fields(object: &Value, leave_out: &[&str]) -> String {
    let mut rows = Vec::new();
    for (key, value) in object.as_object().into_iter().flatten() {
        let label = format!("{}:", label(key));
        match value {
            _ if value.is_null() || leave_out.contains(&key.as_str()) => {}
            Value::Array(items) if !items.is_empty() => {
                let labels = [label].into_iter().chain(std::iter::repeat(String::new()));
                rows.extend(labels.zip(items).map(|(label, item)| vec![label, cell(key, item)]));
            }
            _ => rows.push(vec![label, cell(key, value)]),
        }
    }
    draw(rows)
}

pub(crate) fn table(rows: &[Value], columns: &[&str]) -> String {
    let header = columns.iter().map(|key| label(key).to_uppercase()).collect();
    let rows = rows.iter().map(|row| columns.iter().map(|key| cell(key, &row[key])).collect());
    draw([header].into_iter().chain(rows))
}

fn draw(rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table.load_preset(NOTHING).add_rows(rows);
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}

fn label(key: &str) -> String {
    key.trim_end_matches("_bytes").replace('_', " ")
}

fn cell(key: &str, value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::Bool(yes) => if *yes { "yes" } else { "no" }.into(),
        Value::Number(number) => match number.as_u64() {
            Some(bytes) if key.ends_with("_bytes") => size::human(bytes),
            _ => number.to_string(),
        },
        Value::String(text) => text.replace(char::is_control, " "),
        Value::Array(items) if items.is_empty() => "-".into(),
        Value::Array(items) => items.iter().map(|item| cell(key, item)).collect::<Vec<_>>().join(","),
        Value::Object(fields) => fields.iter().map(|(key, value)| cell(key, value)).collect::<Vec<_>>().join(" "),
    }
}

/// `text` as one word of a shell command.
pub(crate) fn shell_word(text: &str) -> String {
    let plain = |c: char| c.is_ascii_alphanumeric() || "_-.:/+@".contains(c);
    if !text.is_empty() && text.chars().all(plain) { text.into() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn tables_show_sizes_and_gaps() {
        let rows = [json!({"name": "a", "size_bytes": 1536, "hosts": ["x", "y"]}), json!({"name": "long-name"})];
        let expected = "NAME       SIZE     HOSTS\na          1.5 KiB  x,y\nlong-name  -        -";
        assert_eq!(table(&rows, &["name", "size_bytes", "hosts"]), expected);
        assert_eq!(fields(&rows[0], &["name"]), "size:   1.5 KiB\nhosts:  x\n        y");
    }

    #[test]
    fn a_shell_reads_words_back_unchanged() {
        for text in ["nqn.2014-08.org:x", "", "a b", "it's", "$(echo x)`echo y`;*~!\\\"", "{a,b}"] {
            let script = format!("printf '[%s]' {}", shell_word(text));
            let output = std::process::Command::new("sh").args(["-c", &script]).output().unwrap();
            assert_eq!(String::from_utf8(output.stdout).unwrap(), format!("[{text}]"));
        }
    }
}
