"""The style sheets of the drawing. It brings its own colours, so any notebook theme suits it."""

PAGE_STYLE = """
body { margin: 0; background: #f6f7f9; }
main { max-width: 1080px; margin: 0 auto; padding: 16px 8px; }
h1 { margin: 0 12px; font: 600 20px system-ui, sans-serif; color: #1c2430; }
"""

STYLE = """
.aiodata { padding: 12px; border-radius: 8px; background: #f6f7f9; color: #1c2430;
  font: 13px/1.4 system-ui, sans-serif; text-align: left; overflow-wrap: anywhere; }
.aiodata div { box-sizing: border-box; }
.aio-totals { display: flex; flex-wrap: wrap; gap: 4px 36px; margin-bottom: 12px; color: #566070; }
.aio-value { font-size: 17px; font-weight: 600; color: #1c2430; }
.aio-verdict, .aio-warning { margin-bottom: 8px; padding: 8px 14px; border-radius: 4px;
  border-left: 4px solid #c2410c; background: #fff; }
.aio-warning { border-color: #ca8a04; background: #fefce8; }

.aio-drawing { display: flex; overflow-x: auto; padding: 10px 2px; }
.aio-flow { display: flex; flex: 1 1 0; flex-direction: column; align-items: center; }
.aio-branches { display: flex; justify-content: center; align-self: stretch; }
.aio-branches > .aio-flow { position: relative; justify-content: flex-end; padding: 0 8px; }
.aio-branches > .aio-flow::after { content: ""; position: absolute; left: 0; right: 0; bottom: 0;
  border-bottom: 2px solid #98a2b3; }
.aio-branches > .aio-flow:first-child::after { left: calc(50% - 1px); }
.aio-branches > .aio-flow:last-child::after { right: calc(50% - 1px); }
.aio-line, .aio-arrow { position: relative; flex: none; width: 2px; height: 16px;
  background: #98a2b3; }
.aio-arrow::after { content: ""; position: absolute; left: -4px; bottom: -6px;
  border: 5px solid transparent; border-top: 7px solid #98a2b3; }
.aio-inner { flex: none; width: 100%; padding: 4px 8px 8px; border: 1px dashed #98a2b3;
  border-radius: 8px; }
.aio-group { display: flex; flex-wrap: wrap; align-items: flex-end; align-self: stretch; gap: 8px;
  padding: 4px 8px 8px; border: 2px solid #98a2b3; border-radius: 8px; }
.aio-group > .aio-flow { flex-basis: 230px; }
.aio-group > .aio-caption { width: 100%; margin: 0; text-align: center; }
.aio-caption { margin-bottom: 4px; font-size: 12px; color: #566070; }

.aio-card { position: relative; width: 100%; min-width: 230px; max-width: 520px; padding: 7px 12px;
  border: 1px solid #d0d5dd; border-radius: 6px; background: #fff; }
.aio-plan .aio-card { max-width: 420px; }
.aio-bottleneck { border-color: #c2410c; box-shadow: 0 0 0 1px #c2410c; background: #fff7ed; }
.aio-heading { display: flex; flex-wrap: wrap; align-items: baseline; gap: 0 8px; }
.aio-name { font-size: 14px; font-weight: 600; }
.aio-badge { padding: 0 7px; border-radius: 9px; background: #c2410c; color: #fff;
  font-size: 11px; font-weight: 600; }
.aio-origin { margin-left: auto; font-size: 11px; color: #566070; }
.aio-call { font: 11px/1.5 ui-monospace, monospace; color: #566070; }
.aio-bar { display: flex; height: 8px; margin: 5px 0 4px; overflow: hidden; border-radius: 4px;
  background: #eef0f3; }
.aio-working { background: #1d4ed8; }
.aio-starved { background: #b6c0cf; }
.aio-blocked { background: #f0b429; }
.aio-figures, .aio-legend { display: flex; flex-wrap: wrap; gap: 0 14px; font-size: 12px;
  color: #566070; }
.aio-figures b { color: #1c2430; font-weight: 600; }
.aio-tags { display: flex; flex-wrap: wrap; gap: 4px; margin-top: 4px; }
.aio-tag { padding: 0 6px; border-radius: 4px; background: #eef0f3; font-size: 11px; }
.aio-tuned { background: #dbeafe; }
.aio-legend { justify-content: center; margin-top: 4px; }
.aio-key { display: inline-block; width: 10px; height: 10px; margin-right: 5px;
  border-radius: 2px; }
"""
