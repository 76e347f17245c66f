// What stands around the page's figures: its style, the job's state, waits and recoveries, and the words explained.
#pragma once

#include <ctime>
#include <string>

#include "lockstep/detail/control/status.hpp"
#include "lockstep/detail/report/format.hpp"
#include "lockstep/detail/report/story.hpp"

namespace lockstep::detail::reporting {

// The page's state ends at the first of these, and its waits at the second.
inline constexpr std::string_view page_waits_mark = "<!--waits-->";
inline constexpr std::string_view page_rest_mark = "<!--figures-->";

// Class pN has the colour of part N.
inline constexpr const char* page_style = R"(<style>
:root{color-scheme:light dark}
body{font:14px/1.45 system-ui,sans-serif;max-width:920px;margin:20px auto;padding:0 16px;overflow-wrap:anywhere}
h1{font-size:22px;margin:0}h2{font-size:16px;margin:20px 0 6px}p{margin:4px 0}small{opacity:.75}
.finding,.state{border-left:4px solid #d55e00;background:#8881;padding:6px 12px;margin:10px 0}
.healthy,.finished{border-color:#009e73}.running{border-color:#0072b2}.stopped,.unmeasured{border-color:#999}
pre{white-space:pre-wrap;margin:4px 0;font-size:12px}
.row{display:flex;align-items:center;margin:4px 0}.row>span{flex:0 0 70px}
.track,.axis{position:relative;flex:1;height:26px}.axis{height:20px;border-top:1px solid #888}
.axis b{position:absolute;font:12px/20px sans-serif;white-space:nowrap;border-left:1px solid #888;padding-left:3px}
.track i{position:absolute;top:0;height:100%;min-width:1px;overflow:hidden;font:12px/26px sans-serif;text-align:center}
.steps i{height:17px}.steps .p6{top:19px;height:7px}.steps .p1{box-shadow:inset 1px 0 #000}
.key{display:inline-block;margin-right:14px;font-size:12px}.key i{display:inline-block;width:10px;height:10px;margin-right:4px}
i{color:#000}.p0{background:#e69f00}.p1{background:#8ecdf0}.p2{background:#3cb896}.p3{background:#ea7a3c}
.p4{background:#d99bbd}.p5{background:#bbb}.p6{background:#0072b2}
svg{width:100%;font-size:12px;fill:currentColor}path{stroke:#8884}circle{fill:#0072b2}.over{fill:#d00}
.recovery{stroke:#d55e00;stroke-dasharray:4}
.wide{overflow-x:auto}hr{margin:32px 0}table{border-collapse:collapse;white-space:nowrap;font-size:13px}
td,th{padding:2px 9px;text-align:right;border-bottom:1px solid #8884}
.waits td,.waits th{text-align:left;white-space:normal;overflow-wrap:break-word}
dl{display:grid;grid-template-columns:auto 1fr;gap:2px 14px;margin:0;font-size:13px}dt{font-weight:bold}dd{margin:0}
</style>
)";

inline constexpr const char* page_words = R"(<h2>Words</h2>
<dl><dt>rank<dd>One of the job's processes or threads.
<dt>step<dd>From the end of one reduction of the gradients to the end of the next. The next six parts add up to it.
<dt>data<dd>Waiting for a batch. It is measured in lockstep's loaders and in a timed_section; otherwise it counts as compute.
<dt>compute<dd>Forward, backward, and all else that is not counted elsewhere.
<dt>optimizer<dd>The update of the weights, where a timed_section marks it.
<dt>exposed<dd>Communication that the program waits for, even when no rank is late.
<dt>waiting<dd>Waiting for a slower rank to arrive.
<dt>between<dd>From the start of a step until it asks for data: logging, for one.
<dt>hidden<dd>Communication that runs beside compute, and so adds nothing to the step.
<dt>sent<dd>The bytes that a rank sends in a step.
<dt>lockstep, process<dd>The peak memory of the library's buffers, and of the whole process.
<dt>unit<dd>A part of a fully sharded model, whose weights are gathered when it is used.
<dt>pause<dd>A rare step of over ten times the usual length, as with an evaluation. The means leave it out.
<dt>efficiency<dd>The speed-up over one rank, divided by the number of ranks.
</dl>
)";

inline std::string as_html(std::string_view text) { return escaped(text, markup::html); }

LOCKSTEP_DETAIL_COLD inline std::string utc_text(double seconds) {
  const auto whole = static_cast<std::time_t>(seconds);
  std::tm parts{};
  std::array<char, 40> text{};
  if (::gmtime_r(&whole, &parts) != nullptr) std::strftime(text.data(), text.size(), "%Y-%m-%d %H:%M:%S UTC", &parts);
  return text.data();
}

/// Hidden, unless its script finds the time of writing long past by the reader's clock.
LOCKSTEP_DETAIL_COLD inline std::string stale_notice(double written_at, std::uint64_t nonce) {
  return concat("<div id=stale class=state hidden><p><b>stale:</b> the job was running at ", utc_text(written_at),
                R"(, and has written nothing for <span id=age></span> s.</p>
<p>It was killed or suspended, its host or disk is down, or the program has yet to reach its job.
Or this computer's clock is ahead.</p></div>
<script nonce=)",
                nonce, ">const written=", decimal(written_at), ",limit=", stale_seconds, R"(;
const seconds=Math.round(Date.now()/1000-written),part=id=>document.getElementById(id);
if(seconds>limit){part('age').textContent=seconds;part('state').hidden=true;part('stale').hidden=false;
document.title='stale: lockstep step report'}</script>
)");
}

/// Only a running job's page reloads itself, and has a script.
LOCKSTEP_DETAIL_COLD inline std::string page_opening(const job_story& story) {
  const bool runs = story.state == job_state::running;
  const char* const state = name_of(story.state);
  const std::string time = utc_text(story.written_at);
  const std::uint64_t nonce = random_word();
  std::string out = concat(
      "<!doctype html>\n<html lang=\"en\"><meta charset=\"utf-8\">"
      "<meta name=\"viewport\" content=\"width=device-width,initial-scale=1\">\n"
      "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'",
      runs ? concat("; script-src 'nonce-", nonce, "'\">\n<meta http-equiv=\"refresh\" content=\"3") : "",
      "\">\n<title>", state, ": lockstep step report</title>\n", page_style, "<h1>Step report</h1>\n");
  append(out, {"<div id=state class=\"state ", state, "\"><p><b>", state, "</b> at ", time});
  if (!runs)
    return concat(out, "</p>", story.cause.empty() ? "" : concat("<pre>", as_html(story.cause), "</pre>"), "</div>\n");
  return concat(out, ". <small>The page reloads itself. If that time is over ", stale_seconds,
                " s ago, it is stale.</small></p></div>\n", stale_notice(story.written_at, nonce));
}

LOCKSTEP_DETAIL_COLD inline std::string page_waits(const standstill& held_up, double time) {
  if (held_up.waits.empty() && held_up.silent_ranks.empty()) return {};
  std::string out = concat("<h2>Who waits for whom <small>at ", utc_text(time), "</small></h2>\n");
  if (!held_up.silent_ranks.empty()) {
    append(out, {"<div class=finding><p><b>Silent: ", name_ranks(held_up.silent_ranks),
                 ".</b> No heartbeat comes from such a rank: ", silence_causes, ".</p></div>\n"});
  }
  if (held_up.waits.empty()) return out;
  out += "<div class=wide><table class=waits><tr><th>who<th>waits for<th>so far<th>in the call<th>at";
  for (const open_wait& each : held_up.waits) {
    const bool is_known = each.seconds > 0;
    const char* const nobody = is_known ? "all have arrived: a device or the network" : "only rank 0 knows";
    append(out, {"\n<tr><td>", name_ranks(each.ranks), "<td>", each.awaited.empty() ? nobody : name_ranks(each.awaited),
                 "<td>", is_known ? duration(each.seconds) : "", "<td>", as_html(each.call + in_group(each.group)),
                 "<td>", each.line == 0 ? "" : concat(as_html(each.file), ":", each.line)});
  }
  append(out, {"</table></div>\n<p><small>",
               held_up.unlisted_waits == 0 ? "" : concat("And ", counted(held_up.unlisted_waits, "other wait"), ". "),
               "Look at a rank that is waited for and does not wait itself: it is silent, or busy or stuck in the "
               "program's own code.</small></p>\n"});
  return out;
}

LOCKSTEP_DETAIL_COLD inline std::string page_recoveries(const job_story& story) {
  if (story.recoveries == 0) return {};
  std::string out =
      concat("<h2>Recoveries: ", story.recoveries,
             "</h2>\n<p><small>Each time, the ranks went on from their last commit. The figures below are "
             "from after the last one.</small></p>\n<ol start=",
             std::max(story.recoveries + 1 - static_cast<int>(story.recovery_causes.size()), 1), ">");
  for (const std::string& cause : story.recovery_causes) append(out, {"<li>", as_html(cause), "\n"});
  return out + "</ol>\n";
}

}  // namespace lockstep::detail::reporting
