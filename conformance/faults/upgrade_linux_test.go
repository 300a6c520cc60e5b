package faults

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/internal/testkit/agent"
	"github.com/sdpnet/sdpnet/sdp"
)

// preferred is in the order that Dial tries.
var preferred = []sdp.Transport{sdp.SharedMemory, sdp.RDMA, sdp.Rsocket, sdp.TCP}

// An allowed is a value of SDP_TRANSPORTS. It is empty for the default.
type allowed []sdp.Transport

func (a allowed) has(tr sdp.Transport) bool { return len(a) == 0 || slices.Contains(a, tr) }

func (a allowed) String() string {
	var names []string
	for _, tr := range a {
		names = append(names, tr.String())
	}
	return cmp.Or(strings.Join(names, ","), "default")
}

// everyChoice returns the default, and every list that can be made of the transports.
func everyChoice(transports ...sdp.Transport) []allowed {
	choices := []allowed{nil}
	for _, tr := range transports {
		for _, c := range choices {
			choices = append(choices, append(slices.Clone(c), tr))
		}
	}
	return choices
}

// An upgrade is a fleet in which the programs of one role run today's code, with a value of
// SDP_VERIFY, and the others run a release.
type upgrade struct{ role, verify string }

// promised returns the transport that docs/deployment.md gives under "Upgrading a fleet",
// or 0 for no connection.
func (u upgrade) promised(common []sdp.Transport) sdp.Transport {
	switch tcp := slices.Contains(common, sdp.TCP); {
	case tcp && (u.verify == "require" || u.verify == "auto" && u.role == "dialler"):
		return sdp.TCP
	case u.verify == "require":
		return 0
	}
	return common[0]
}

func TestReleasedPeerUnderEachSetting(t *testing.T) {
	t.Parallel()
	upgrades := map[string]upgrade{}
	for _, role := range []string{"listener", "dialler"} {
		for _, verify := range []string{"auto", "off", "require"} {
			upgrades["new_"+role+"_"+verify] = upgrade{role, verify}
		}
	}
	on(t, func(t *testing.T, tr sdp.Transport) {
		choices := everyChoice(sdp.SharedMemory, sdp.TCP)
		if tr == sdp.RDMA {
			choices = testkit.Size(everyChoice(preferred...), []allowed{
				nil, {sdp.RDMA}, {sdp.Rsocket}, {sdp.RDMA, sdp.TCP}, {sdp.Rsocket, sdp.TCP},
				{sdp.RDMA, sdp.Rsocket, sdp.TCP}, // what the default comes to between two hosts
			})
		}
		for _, r := range releases {
			t.Run(r.commit[:7], func(t *testing.T) {
				together(t, upgrades, func(t *testing.T, u upgrade) { u.connectAll(t, r, local(tr), choices) })
			})
		}
	}, sdp.SharedMemory, sdp.RDMA)
}

// connectAll dials once for each two choices that have a transport in common.
func (u upgrade) connectAll(t *testing.T, r release, e agent.Endpoint, choices []allowed) {
	client, server := spawn(t, r.peer), spawn(t, agent.WithEnv("SDP_VERIFY="+u.verify))
	if u.role == "dialler" {
		client, server = server, client
	}
	client.makeKnown(e)
	e.Any = true
	// The listeners stay open, so that no dial is affected by what an earlier one learned of its port.
	listeners := map[agent.ID]string{}
	for _, theirs := range choices {
		for _, ours := range choices {
			common := slices.DeleteFunc(slices.Clone(preferred), func(tr sdp.Transport) bool { return !ours.has(tr) || !theirs.has(tr) })
			if len(common) == 0 {
				continue
			}
			name := fmt.Sprintf("%v_to_%v", ours, theirs)
			t.Run(name, func(t *testing.T) {
				listening := agent.Listen.Start(server, e.With(theirs...)).Reply(t)
				if u == (upgrade{"listener", "require"}) && slices.Equal(theirs, allowed{sdp.Rsocket}) {
					require.Contains(t, listening.Err, "SDP_VERIFY=require")
					return
				}
				require.Empty(t, listening.Err)
				ln, target := listening.Value.ID, e.With(ours...)
				listeners[ln], target.Address = name, listening.Value.Address
				agent.AcceptAll.Call(t, server, ln)
				requireConnection(t, client, server, target, ln, u.promised(common))
			})
		}
	}
	for ln, name := range listeners {
		agent.CloseListener.Call(t, server, ln)
		extra := agent.Accept.Start(server, ln).Reply(t)
		assert.NotEmpty(t, extra.Err, "%s: the server saw another connection: %+v", name, extra.Value)
	}
}

// requireConnection checks that a dial gets the transport, and is the next that ln accepts.
// If want is 0, it checks that the dial gets nowhere.
func requireConnection(t *testing.T, client, server *process, e agent.Endpoint, ln agent.ID, want sdp.Transport) {
	dialled := agent.Dial.Start(client, e).Reply(t)
	if want == 0 {
		// A listener without tcp holds the port, and resets what comes there.
		if dialled.Err == "" {
			require.Equal(t, "tcp", dialled.Value.Transport)
			require.Equal(t, syscall.ECONNRESET, agent.Receive.Start(client, agent.Transfer{Bytes: 1}).Reply(t).Errno)
		}
		return
	}
	require.Empty(t, dialled.Err)
	require.Equal(t, want.String(), dialled.Value.Transport, "fallbacks: %v", dialled.Value.Fallbacks)
	accepted := agent.Accept.Call(t, server, ln)
	require.Equal(t, want.String(), accepted.Transport)
	require.Equal(t, dialled.Value.Local, accepted.Remote)
	for _, ends := range [][2]*process{{client, server}, {server, client}} {
		agent.Send.Call(t, ends[0], agent.Transfer{Bytes: 100, Then: agent.CloseWrite})
		require.EqualValues(t, 100, agent.Drain.Call(t, ends[1], agent.Latest))
	}
	agent.Close.Call(t, client, agent.Latest)
	agent.Close.Call(t, server, agent.Latest)
}
