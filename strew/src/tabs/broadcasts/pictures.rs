//! The three pictures of a broadcast, as SVG.

use std::f64::consts::TAU;

use maud::{Markup, html};
use strew_protocol::{gauges::BlockMap, units};
use strew_ui::Request;

use super::model::Detail;
use crate::tabs::parts;

const WIDTH: f64 = 640.0;
pub const LABEL_CHARS_MAX: usize = 14;

type Point = (f64, f64);

/// Names differ at their ends.
fn label(name: &str) -> String {
    match name.chars().count().checked_sub(LABEL_CHARS_MAX) {
        Some(excess @ 1..) => format!("…{}", name.chars().skip(excess + 1).collect::<String>()),
        _ => name.into(),
    }
}

fn at((x, y): Point) -> String {
    format!("{x:.1} {y:.1}")
}

/// The point at `distance` from `from`, on the way to `to`.
fn towards(from: Point, to: Point, distance: f64) -> Point {
    // A call of `hypot` would make the binary need glibc 2.35.
    let length = ((to.0 - from.0).powi(2) + (to.1 - from.1).powi(2)).sqrt();
    let share = distance / length.max(1e-6);
    (from.0 + (to.0 - from.0) * share, from.1 + (to.1 - from.1) * share)
}

/// The groups stand in a ring around the origin. No place depends on the links, so nothing jumps when they change.
pub fn links(detail: &Detail, request: &Request) -> Markup {
    const RING: f64 = 212.0;
    const HUB: f64 = 30.0;
    let count = detail.groups.len();
    let disc = if count > 20 { 15.0 } else { 20.0 };
    let ray = |index: usize, radius: f64| {
        let (sine, cosine) = (TAU * (index as f64 + 0.5) / count as f64).sin_cos();
        (radius * sine, -radius * cosine)
    };
    let most = detail.links.iter().map(|link| link.count).max().unwrap_or(1) as f64;
    let is_sparse = detail.links.len() <= 2 * count;
    let hub = if detail.has_origin { "origin" } else { "holders" };
    html! { svg.chart viewBox="-320 -275 640 550" role="group" aria-label="Who feeds whom" {
        @for link in &detail.links {
            @let (from, to) = (link.source.map_or((0.0, 0.0), |source| ray(source, RING)), ray(link.leecher, RING));
            // Each direction bends to its own side, and so around the origin.
            @let side = if link.source.is_some() { 0.12 } else { 0.0 };
            @let bend = ((from.0 + to.0) * 0.28 + (to.1 - from.1) * side, (from.1 + to.1) * 0.28 - (to.0 - from.0) * side);
            @let (start, tip) = (towards(from, bend, if link.source.is_some() { disc } else { HUB }), towards(to, bend, disc + 3.0));
            @let base = towards(tip, bend, 9.0);
            @let wing = ((tip.1 - base.1) * 0.38, (base.0 - tip.0) * 0.38);
            @let source = link.source.map_or("hub".into(), |source| source.to_string());
            g.edge.strong[is_sparse || link.source.is_none()].(if link.source.is_some() { "calm" } else { "busy" }) data-keys={ (source) " " (link.leecher) } {
                path.stroke stroke-width=(format!("{:.1}", 0.6 + 0.8 * link.count as f64 / most)) d={ "M" (at(start)) "Q" (at(bend)) " " (at(base)) } {}
                path.solid d={ "M" (at(tip)) "L" (at((base.0 + wing.0, base.1 + wing.1))) "L" (at((base.0 - wing.0, base.1 - wing.1))) "Z" } {}
            }
        }
        g.busy data-key="hub" tabindex="0" {
            circle.disc r=(HUB) {} circle.area r=(HUB) {} circle.stroke r=(HUB) stroke-width="2" {}
            text.named text-anchor="middle" dy="4" { (hub) }
        }
        @for (index, group) in detail.groups.iter().enumerate() {
            @let (centre, outside) = (ray(index, RING), ray(index, RING + disc + 12.0));
            @let about = format!("{}: {}, {}", group.name, units::count(group.nodes, "node"), parts::percent(group.progress));
            a class=(group.tone) data-id=(group.name) data-key=(index) data-stays aria-label=(about) href={ (request.link(&[("nodes-filter", &group.filter), ("nodes-page", "")])) "#nodes" } {
                title { (about) }
                g transform={ "translate(" (at(centre)) ")" } {
                    circle.disc r=(disc) stroke-width="4" {}
                    circle.stroke r=(disc) stroke-width="4" pathLength="1" stroke-dasharray={ (format!("{:.3}", group.progress)) " 1" } transform="rotate(-90)" {}
                    text.named text-anchor="middle" dy="4" { @match group.tone { "good" => "✓", "bad" => "!", _ => ((group.progress * 100.0).floor()) } }
                }
                text.named transform={ "translate(" (at(outside)) ")" } dy="4" text-anchor=(if outside.0.abs() < 1.0 { "middle" } else if outside.0 < 0.0 { "end" } else { "start" }) { (label(&group.name)) }
            }
        }
    } }
}

pub fn blocks(detail: &Detail) -> Markup {
    const SHADES: u8 = 4;
    let longest = detail.groups.iter().map(|group| label(&group.name).chars().count()).max().unwrap_or(0);
    let (left, row) = (14.0 + 8.5 * longest as f64, if detail.groups.len() > 10 { 14.0 } else { 20.0 });
    let cell = (WIDTH - left - 48.0) / BlockMap::CELLS as f64;
    let cells = |blocks: &[u8], shade: u8| {
        let shown = (0..).zip(blocks).filter(|(_, fill)| fill.div_ceil(u8::MAX / SHADES + 1) == shade);
        shown
            .map(|(index, _)| {
                format!("M{:.1} 1h{:.1}v{}h-{1:.1}z", left + cell * f64::from(index), cell - 1.0, row - 2.0)
            })
            .collect::<String>()
    };
    html! { svg.chart viewBox={ "0 0 " (WIDTH) " " (row * detail.groups.len() as f64 + 2.0) } role="img" aria-label="The blocks that each node holds" {
        @for (index, group) in detail.groups.iter().enumerate() {
            g class=(group.tone) transform={ "translate(0 " (row * index as f64) ")" } {
                text.named x=(left - 8.0) y=(row / 2.0 + 4.0) text-anchor="end" { (label(&group.name)) }
                path.track d=(cells(&group.blocks, 0)) {}
                @for shade in 1..=SHADES { path.solid fill-opacity=(0.1 + 0.9 * f64::from(shade) / f64::from(SHADES)) d=(cells(&group.blocks, shade)) {} }
                text x=(WIDTH) y=(row / 2.0 + 4.0) text-anchor="end" { (parts::percent(group.progress)) }
            }
        }
    } }
}

pub fn throughput(detail: &Detail) -> Markup {
    const LEFT: f64 = 96.0;
    const TOP: f64 = 10.0;
    const BOTTOM: f64 = 84.0;
    let (Some(&(_, first)), Some(&(end, _))) = (detail.throughput.first(), detail.throughput.last()) else {
        return parts::advice(if detail.line.state == "RUNNING" {
            "The first figures come after a second or two."
        } else {
            "It was over too soon for a curve."
        });
    };
    let most = detail.throughput.iter().map(|&(_, rate)| rate).fold(1.0, f64::max);
    let point = |&(seconds, rate): &Point| {
        at((LEFT + (WIDTH - LEFT) * seconds / end, BOTTOM - (BOTTOM - TOP) * rate / most))
    };
    let curve = [(0.0, first)].iter().chain(&detail.throughput).map(point).collect::<Vec<_>>().join("L");
    html! { svg.chart.busy viewBox={ "0 0 " (WIDTH) " 104" } role="img" aria-label={ "Throughput over time, at most " (parts::rate(most)) } {
        @for (y, rate) in [(TOP, most), (BOTTOM, 0.0)] {
            path.rule d={ "M" (LEFT) " " (y) "H" (WIDTH) } {}
            text x=(LEFT - 8.0) y=(y + 4.0) text-anchor="end" { (parts::rate(rate)) }
        }
        path.area d={ "M" (LEFT) " " (BOTTOM) "L" (curve) "V" (BOTTOM) "Z" } {}
        path.stroke stroke-width="2" d={ "M" (curve) } {}
        text x=(LEFT) y="101" { "0 s" }
        text x=(WIDTH) y="101" text-anchor="end" { (units::time(end)) }
    } }
}
