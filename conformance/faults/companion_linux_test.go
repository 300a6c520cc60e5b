package faults

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/internal/testkit/agent"
	"github.com/sdpnet/sdpnet/sdp"
)

// Tests on RDMA allow TCP too, as programs do by default, so their connections have a
// companion. This file has what they need for that, and for the tests without one.

// alone is local with no other transport, so that an RDMA connection has no companion.
func alone(tr sdp.Transport) agent.Endpoint { return local(tr).With(tr) }

func hasCompanion(e agent.Endpoint) bool {
	return len(e.Transports) > 1 && e.Transports[0] == sdp.RDMA && slices.Contains(e.Transports, sdp.TCP)
}

// inEachMode is on, and then runs test on RDMA alone. It is for what a companion changes.
func inEachMode(t *testing.T, test func(*testing.T, agent.Endpoint), others ...sdp.Transport) {
	on(t, func(t *testing.T, tr sdp.Transport) { test(t, local(tr)) }, append(others, sdp.RDMA)...)
	t.Run("rdma_alone", func(t *testing.T) {
		needRDMA(t)
		test(t, alone(sdp.RDMA))
	})
}

// inAllModes is inEachMode with the transports of onAll.
func inAllModes(t *testing.T, test func(*testing.T, agent.Endpoint)) {
	inEachMode(t, test, sdp.TCP, sdp.SharedMemory)
}

// makeKnown keeps this process's dials of e from falling back because the host is slow.
func makeKnown(t *testing.T, e agent.Endpoint) {
	t.Helper()
	if hasCompanion(e) {
		makeHostKnown(t, rdmaAddr)
	}
}

func makeHostKnown(t *testing.T, host string) {
	t.Helper()
	require.NoError(t, testkit.MakeKnown(host, func(address string) error {
		_, err := alone(sdp.RDMA).Dialer().Dial("tcp", address)
		return err
	}))
}

// makeKnown does the same for the agent's dials.
func (p *process) makeKnown(e agent.Endpoint) {
	p.t.Helper()
	if hasCompanion(e) {
		require.NoError(p.t, testkit.MakeKnown(rdmaAddr, func(address string) error {
			e.Address = address
			return errors.New(agent.Dial.Start(p, e.With(sdp.RDMA)).Reply(p.t).Err)
		}))
	}
}

// troubles lists the moves and the failed proofs.
func troubles(s sdp.Stats) string {
	return fmt.Sprintf("moves: %v; failed proofs: %v", s.Moves, s.FailedProofs)
}

// watch fails the test if a connection moves or a proof fails, here or in the agent. It asks
// nothing of a test that kills the agent or leaves it stopped, or that sets p.troubled.
func (p *process) watch(e agent.Endpoint) {
	if !hasCompanion(e) || p.watched {
		return
	}
	p.watched = true
	before := troubles(sdp.ReadStats())
	p.t.Cleanup(func() {
		status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.PID))
		if p.troubled || err != nil || strings.Contains(string(status), "\nState:\tT") {
			return
		}
		assert.Equal(p.t, before, troubles(sdp.ReadStats()), "in the test's process")
		assert.Equal(p.t, troubles(sdp.Stats{}), troubles(p.usage().Stats), "in the agent")
	})
}
