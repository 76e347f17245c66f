// The report as one page, which has no script and loads nothing.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "lockstep/detail/report/summary.hpp"
#include "lockstep/detail/report/timeline.hpp"

namespace lockstep::detail::reporting {

// Class pN has the colour of part N.
inline constexpr const char* page_head = R"(<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width,initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>lockstep step report</title>
<style>
:root{color-scheme:light dark}
body{font:14px/1.45 system-ui,sans-serif;max-width:920px;margin:20px auto;padding:0 16px;overflow-wrap:anywhere}
h1{font-size:22px;margin:0}h2{font-size:16px;margin:20px 0 6px}p{margin:4px 0}small{opacity:.75}
.finding{border-left:4px solid #d55e00;background:#8881;padding:6px 12px;margin:10px 0}.healthy{border-color:#009e73}
.row{display:flex;align-items:center;margin:4px 0}.row>span{flex:0 0 70px}
.track{position:relative;flex:1;height:26px}
.track i{position:absolute;top:0;height:100%;min-width:1px;overflow:hidden;font:12px/26px sans-serif;text-align:center}
.steps i{height:17px}.steps .p6{top:19px;height:7px}.steps .p1{box-shadow:inset 1px 0 #000}
.key{display:inline-block;margin-right:14px;font-size:12px}.key i{display:inline-block;width:10px;height:10px;margin-right:4px}
i{color:#000}.p0{background:#e69f00}.p1{background:#8ecdf0}.p2{background:#3cb896}.p3{background:#ea7a3c}
.p4{background:#d99bbd}.p5{background:#bbb}.p6{background:#0072b2}
.wide{overflow-x:auto}hr{margin:32px 0}table{border-collapse:collapse;white-space:nowrap;font-size:13px}
td,th{padding:2px 9px;text-align:right;border-bottom:1px solid #8884}
</style>
<h1>Step report</h1>
)";

class page {
 public:
  /// A section for each group.
  LOCKSTEP_DETAIL_COLD static std::string of(const std::vector<breakdown>& groups) {
    std::string out = page_head;
    for (const breakdown& each : groups) out += concat(&each == groups.data() ? "" : "<hr>\n", page(each).section());
    return out + "</html>\n";
  }

 private:
  using words = std::initializer_list<text_piece>;

  explicit page(const breakdown& job) noexcept : job_(job) {}

  static std::string text(std::string_view given) { return escaped(given, markup::html); }
  LOCKSTEP_DETAIL_COLD void add(words pieces) { append(out_, pieces); }
  LOCKSTEP_DETAIL_COLD void cell(std::string_view content) { add({"<td>", content}); }
  LOCKSTEP_DETAIL_COLD void key(std::size_t colour, const char* label) {
    add({"<span class=key><i class=p", colour, "></i>", label, "</span>"});
  }

  LOCKSTEP_DETAIL_COLD void block(std::size_t colour, double left, double width, words title, std::string_view label) {
    add({"<i class=p", colour, " style=\"left:", decimal(100 * left, 3), "%;width:", decimal(100 * width, 3),
         "%\" title=\""});
    add(title);
    add({"\">", label, "</i>"});
  }

  LOCKSTEP_DETAIL_COLD std::string section() {
    add({"<p>", text(headline(job_)), "<br><small>", text(job_.records[0].setting), "</small></p>\n"});
    for (const finding& each : verdict::on(job_)) {
      add({"<div class=\"finding ", each.kind, "\"><p><b>", each.kind, ":</b> ", text(each.text), ".</p><p>",
           text(each.advice), "</p></div>\n"});
    }
    if (job_.timed_steps != 0) {
      if (job_.is_pipeline()) add({"<p>Idle: ", idle_line(job_), ".</p>\n"});
      bars();
      steps();
      figures();
      outlook();
    }
    return std::move(out_);
  }

  LOCKSTEP_DETAIL_COLD void bars() {
    add({"<h2>The mean step</h2>\n"});
    for (std::size_t rank = 0; rank < job_.ranks.size(); ++rank) {
      const step_means& times = job_.ranks[rank];
      add({"<div class=row><span>rank ", job_.job_rank(rank), "</span><div class=track>"});
      double left = 0;
      for (std::size_t each = 0; each < hidden; ++each) {
        const double share = times.share(static_cast<part>(each));
        if (share < 0.001) continue;
        block(each, left, share, {part_names[each].label, ": ", duration(times.seconds[each])},
              share < 0.05 ? "" : percent(share));
        left += share;
      }
      add({"</div></div>\n"});
    }
    for (std::size_t each = 0; each < hidden; ++each) key(each, part_names[each].label);
  }

  LOCKSTEP_DETAIL_COLD void steps() {
    constexpr std::array<part, 7> colours{compute, data, optimizer, exposed, hidden, hidden, exposed};  // by span_kind
    const timeline laid = lay_out(job_, 8);
    if (laid.spans.empty()) return;
    add({"\n<h2>Timeline <small>steps ", laid.spans.front().span.step, " to ", laid.spans.back().span.step, ", ",
         duration(laid.seconds), "</small></h2>\n"});
    for (std::size_t rank = 0; rank < laid.ranks; ++rank) {
      add({"<div class=row><span>rank ", job_.job_rank(rank), "</span><div class=\"track steps\">"});
      for (const placed_span& each : laid.spans) {
        if (each.rank != rank) continue;
        block(colours[static_cast<std::size_t>(each.span.kind) % colours.size()], ratio(each.start, laid.seconds),
              ratio(each.span.seconds(), laid.seconds), {name_of(each.span.kind), ": ", duration(each.span.seconds())},
              "");
      }
      add({"</div></div>\n"});
    }
    key(data, "waiting for data");
    key(compute, "the program");
    key(optimizer, "optimizer");
    key(exposed, "in finish or synchronize, or waiting for a unit");
    key(hidden, "calls between ranks");
  }

  LOCKSTEP_DETAIL_COLD void figures() {
    add({"\n<h2>Figures <small>for a step, and peak memory</small></h2>\n<div class=wide><table><tr><th>rank"});
    for (const part_name& name : part_names) add({"<th title=\"", name.label, "\">", name.heading});
    add({"<th>moved<th>lockstep<th>process", job_.facts().gpus != 0 ? "<th>GPU<th>its NUMA node<th>processors" : ""});
    for (std::size_t rank = 0; rank < job_.ranks.size(); ++rank) {
      const rank_facts& facts = job_.records[rank].facts;
      add({"\n<tr><td title=\"", text(job_.records[rank].host), "\">", job_.job_rank(rank)});
      for (const double seconds : job_.ranks[rank].seconds) cell(seconds > 0 ? duration(seconds) : "0");
      cell(byte_count(job_.ranks[rank].bytes));
      cell(byte_count(static_cast<double>(facts.library_bytes)));
      cell(byte_count(static_cast<double>(facts.process_bytes)));
      if (job_.facts().gpus == 0) continue;
      cell(byte_count(static_cast<double>(facts.device_bytes)));
      cell(facts.gpu_node < 0 ? "unknown" : concat(facts.gpu_node));
      cell(text(job_.records[rank].cpus));
    }
    add({"</table></div>\n"});
  }

  LOCKSTEP_DETAIL_COLD void outlook() {
    const std::vector<forecast> all = forecasts(job_);
    if (all.empty()) return;
    add({"<h2>Forecast <small>from ", traffic_line(job_), "</small></h2>\n<div class=wide><table><tr><th>ranks",
         "<th>step at this global batch<th>efficiency<th>efficiency at this batch per rank"});
    for (const forecast& each : all) {
      add({"\n<tr><td>", each.ranks, each.ranks == job_.size() ? " (this job)" : "", "<td>",
           duration(each.step_seconds), "<td>", percent(each.efficiency), "<td>", percent(each.scaled_efficiency)});
    }
    add(
        {"</table></div>\n<p><small>A model, not a measurement: it takes every added rank to have a device and a link "
         "like those of this job.</small></p>\n"});
  }

  const breakdown& job_;
  std::string out_;
};

}  // namespace lockstep::detail::reporting
