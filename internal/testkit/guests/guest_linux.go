package guests

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/sdpnet/sdpnet/internal/testkit/agent"
)

// RoCE matches the packets of RDMA over Ethernet, in a rule for nftables.
const RoCE = "udp dport 4791"

// A Guest is reached through its first agent, which runs as root.
type Guest struct {
	*agent.Client
	ctx    context.Context // ends with the guests
	share  string
	tables atomic.Int32 // how many Nft has made
}

// Prepare makes an agent's mailbox, and returns the command that starts the agent.
func (g *Guest) Prepare(t *testing.T) (*agent.Client, []string) {
	folder, err := os.MkdirTemp(g.share, "agent")
	must(t, "making a mailbox", err)
	must(t, "opening a mailbox", os.Chmod(folder, 0o777))
	return agent.Connect(g.ctx, t, folder), agent.CommandLine(t, folder)
}

// Run runs a command whose words have no spaces in them. The reply's value is its
// standard output.
func (g *Guest) Run(t *testing.T, command string) agent.Reply[string] {
	t.Helper()
	return agent.Run.Start(g, command).Wait(t)
}

// Query runs a command that prints a JSON list.
func Query[T any](t *testing.T, g *Guest, command string) (list []T) {
	t.Helper()
	out := g.Run(t, command).Value
	must(t, command+" printed "+out, json.Unmarshal([]byte(out), &list))
	return list
}

// Change runs a command, and runs another when undo is called or the test ends.
func (g *Guest) Change(t *testing.T, command, opposite string) (undo func()) {
	t.Helper()
	g.Run(t, command)
	done := false
	undo = func() {
		if !done {
			done = true
			g.Run(t, opposite)
		}
	}
	t.Cleanup(undo)
	return undo
}

// Nft adds rules to a chain, such as "filter hook input", in a table of their own.
func (g *Guest) Nft(t *testing.T, chain string, rules ...string) (remove func()) {
	t.Helper()
	table := fmt.Sprint("table inet t", g.tables.Add(1))
	return g.Change(t, fmt.Sprintf("nft %s { chain c { type %s priority 0; %s; }; }", table, chain, strings.Join(rules, "; ")), "nft delete "+table)
}
