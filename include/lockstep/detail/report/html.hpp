// The report as one page, which loads nothing.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "lockstep/detail/report/page_frame.hpp"
#include "lockstep/detail/report/plot.hpp"
#include "lockstep/detail/report/summary.hpp"
#include "lockstep/detail/report/timeline.hpp"

namespace lockstep::detail::reporting {

class page {
 public:
  /// A section for each group.
  LOCKSTEP_DETAIL_COLD static std::string of(const std::vector<breakdown>& groups, const job_story& story) {
    std::string out = concat(page_opening(story), page_waits_mark, page_waits(story.held_up, story.written_at),
                             page_rest_mark, page_recoveries(story));
    const breakdown* const main = &main_group(groups);
    for (const breakdown& each : groups) {
      append(out, {&each == groups.data() ? "" : "<hr>\n",
                   page(each).section(&each == main ? story.earlier : step_history())});
    }
    return concat(out, page_words, "</html>\n");
  }

 private:
  using words = std::initializer_list<text_piece>;

  static constexpr std::size_t most_rows = 64;

  explicit page(const breakdown& job) noexcept : job_(job), extremes_(waiting_extremes(job)) {}

  bool has_row(std::size_t rank) const noexcept {
    return rank < most_rows || rank == extremes_.least || rank == extremes_.most;
  }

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

  LOCKSTEP_DETAIL_COLD std::string section(const step_history& earlier) {
    add({"<h2>", as_html(headline(job_)), "</h2>\n<p><small>", as_html(job_.records[0].setting), "</small></p>\n"});
    for (const finding& each : verdict::on(job_)) {
      add({"<div class=\"finding ", each.kind, "\"><p><b>", each.kind, ":</b> ", as_html(each.text), ".</p><p>",
           as_html(each.advice), "</p></div>\n"});
    }
    add({step_time_plot(job_, earlier)});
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
      if (!has_row(rank)) continue;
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
    if (job_.ranks.size() <= most_rows) return;
    add({"<p><small>The first ", most_rows,
         " ranks, and those that wait least and most. report.json has them all.</small></p>"});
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
    add({time_axis(laid.seconds)});
    key(data, "waiting for data");
    key(compute, "the program");
    key(optimizer, "optimizer");
    key(exposed, "in finish or synchronize, or waiting for a unit");
    key(hidden, "calls between ranks");
  }

  LOCKSTEP_DETAIL_COLD void figures() {
    add({"\n<h2>Figures <small>for a step, and peak memory</small></h2>\n<div class=wide><table><tr><th>rank"});
    for (const part_name& name : part_names) add({"<th title=\"", name.label, "\">", name.heading});
    add({"<th>sent<th>lockstep<th>process", job_.facts().gpus != 0 ? "<th>GPU<th>its NUMA node<th>processors" : ""});
    for (std::size_t rank = 0; rank < job_.ranks.size(); ++rank) {
      if (!has_row(rank)) continue;
      const rank_facts& facts = job_.records[rank].facts;
      add({"\n<tr><td title=\"", as_html(job_.records[rank].host), "\">", job_.job_rank(rank)});
      for (std::size_t each = 0; each < part_count; ++each) {
        const double seconds = job_.ranks[rank].seconds[each];
        cell(each == data && !job_.times_data ? not_measured : seconds > 0 ? duration(seconds) : "0");
      }
      cell(byte_count(job_.ranks[rank].bytes));
      cell(byte_count(static_cast<double>(facts.library_bytes)));
      cell(byte_count(static_cast<double>(facts.process_bytes)));
      if (job_.facts().gpus == 0) continue;
      cell(byte_count(static_cast<double>(facts.device_bytes)));
      cell(facts.gpu_node < 0 ? "unknown" : concat(facts.gpu_node));
      cell(as_html(job_.records[rank].cpus));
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
  const rank_extremes extremes_;
  std::string out_;
};

}  // namespace lockstep::detail::reporting
