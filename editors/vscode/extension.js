// Starts `cubec lsp` for .cube files, and again when `cubec.path` changes.

const path = require("node:path");
const { window, workspace } = require("vscode");
const { LanguageClient } = require("vscode-languageclient/node");

let client;

function command() {
  const given = workspace.getConfiguration("cubec").get("path");
  const folder = workspace.workspaceFolders?.[0]?.uri.fsPath;
  // A bare name is looked for on PATH.
  return folder && path.basename(given) !== given ? path.resolve(folder, given) : given;
}

async function start(fileEvents) {
  const server = { command: command(), args: ["lsp"] };
  const documentSelector = ["file", "untitled"].map((scheme) => ({ language: "cube", scheme }));
  client = new LanguageClient("cubec", "Cube", server, { documentSelector, synchronize: { fileEvents } });
  try {
    await client.start();
  } catch {
    window.showErrorMessage(`"${server.command} lsp" did not start. Install cubec, and set cubec.path to its command.`);
  }
}

async function deactivate() {
  if (client?.isRunning()) await client.stop();
}

async function activate(context) {
  const fileEvents = workspace.createFileSystemWatcher("**/*.cube");
  const settings = workspace.onDidChangeConfiguration(async (change) => {
    if (!change.affectsConfiguration("cubec.path")) return;
    await deactivate();
    await start(fileEvents);
  });
  context.subscriptions.push(fileEvents, settings);
  await start(fileEvents);
}

module.exports = { activate, deactivate };
