//! An SVG with a panel of bars for each workload.

use std::fmt::Write;

const PANEL_WIDTH: usize = 420;
const LABEL_WIDTH: usize = 130;
const LONGEST_BAR: f64 = 220.0;
const ROW_HEIGHT: usize = 20;

pub(super) struct Panel {
    pub(super) title: String,
    pub(super) bars: Vec<(&'static str, f64)>,
}

/// Two panels to a row, each on a scale of its own.
pub(super) fn draw(panels: &[Panel]) -> String {
    let panel_height = ROW_HEIGHT * (panels.iter().map(|panel| panel.bars.len()).max().unwrap_or(0) + 2);
    let (width, height) = (2 * PANEL_WIDTH, panels.len().div_ceil(2) * panel_height);
    let mut lines = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12">"#
        ),
        r#"<rect width="100%" height="100%" fill="white"/>"#.to_owned(),
    ];
    for (nth, Panel { title, bars }) in panels.iter().enumerate() {
        let (x, top) = (nth % 2 * PANEL_WIDTH + LABEL_WIDTH, nth / 2 * panel_height + ROW_HEIGHT);
        lines.push(format!(r#"<text x="{x}" y="{top}" font-weight="bold">{title}</text>"#));
        let most = bars.iter().map(|(_, figure)| *figure).fold(0.0, f64::max);
        for ((who, figure), y) in bars.iter().zip((top + ROW_HEIGHT..).step_by(ROW_HEIGHT)) {
            let (length, colour) =
                (LONGEST_BAR * figure / most, if who.starts_with("Varve") { "teal" } else { "silver" });
            let mut bar = format!(r#"<g transform="translate({x} {y})"><text x="-6" text-anchor="end">{who}</text>"#);
            write!(bar, r#"<rect y="-11" width="{length:.1}" height="14" fill="{colour}"/>"#).unwrap();
            lines.push(format!(r#"{bar}<text x="{:.1}">{figure:.0}</text></g>"#, length + 6.0));
        }
    }
    lines.join("\n") + "\n</svg>\n"
}
