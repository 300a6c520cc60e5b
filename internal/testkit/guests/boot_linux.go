package guests

import (
	"context"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/internal/testkit/agent"
)

// The addresses that the runner gives the guests.
var (
	A4 = netip.MustParseAddr("192.0.2.1")
	A6 = netip.MustParseAddr("2001:db8::1")
	B4 = netip.MustParseAddr("192.0.2.2")
	B6 = netip.MustParseAddr("2001:db8::2")
)

// A Pair is two running guests.
type Pair struct {
	A, B *Guest
	Stop func() // shuts them down, if they still run
}

// SkipUnlessAsked skips the test unless SDP_TEST_PAIR is 1. Boot does so too.
func SkipUnlessAsked(t *testing.T) {
	if os.Getenv("SDP_TEST_PAIR") != "1" {
		t.Skip("set SDP_TEST_PAIR=1 to boot two Soft-RoCE guests")
	}
}

// Boot starts two guests that last as long as the test, with further options for the
// runner. The test's package must lie beside the runner's folder, conformance/guest.
func Boot(t *testing.T, options ...string) *Pair {
	SkipUnlessAsked(t)
	ctx, ended := context.WithCancel(context.Background())
	t.Cleanup(ended)
	share := t.TempDir()
	must(t, "opening the shared folder", os.Chmod(share, 0o755))

	p := &Pair{A: &Guest{ctx: ctx, share: share}, B: &Guest{ctx: ctx, share: share}}
	args := slices.Concat(options, []string{"--share", share, "--memory", "1G", "--timeout", "1800", "--pair"})
	for _, g := range []*Guest{p.A, p.B} {
		var command []string
		g.Client, command = g.Prepare(t)
		args = append(args, agent.ShellQuote(command...))
	}

	runner := exec.Command("../guest/run", args...)
	runner.Stdout, runner.Stderr = t.Output(), t.Output()
	runner.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGTERM}
	runner.Env = slices.DeleteFunc(os.Environ(), func(v string) bool { // These tests are of the default settings.
		return strings.HasPrefix(v, "SDP_") && !strings.HasPrefix(v, "SDP_LOG=")
	})
	must(t, "starting the guest runner", runner.Start())
	var failure error
	go func() {
		failure = runner.Wait()
		ended()
	}()
	p.Stop = func() {
		agent.Quit.Start(p.B, agent.None{})
		defer time.AfterFunc(testkit.Timeout, func() { _ = runner.Process.Signal(syscall.SIGTERM) }).Stop()
		<-ctx.Done()
		must(t, "the guest runner", failure)
	}
	t.Cleanup(p.Stop)

	for _, g := range []*Guest{p.A, p.B} {
		must(t, "booting the guests", g.AwaitReady())
	}
	return p
}

func must(t *testing.T, what string, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%s: %v", what, err)
	}
}
