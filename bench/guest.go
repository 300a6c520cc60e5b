package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"
)

// A site is where a row is measured.
type site int

const (
	onHost site = iota
	inGuest
	inPair
	nowhere // it needs two guests, and -rdma boots none
)

func (r row) site(s settings) site {
	switch {
	case r.needsPair && s.RDMA.IsValid():
		return nowhere
	case r.needsPair:
		return inPair
	case r.needsRDMA && !s.RDMA.IsValid():
		return inGuest
	}
	return onHost
}

// A guestJob holds the instructions for the copy of this program that runs in a guest.
type guestJob struct {
	settings
	Rows    []string
	Results string // a file in the shared folder
}

// measureInGuests boots one guest with two processors, or a pair with one each, for all the rows.
func (all results) measureInGuests(ctx context.Context, s settings, at site, rows []row, progress io.Writer) error {
	root, err := moduleRoot(ctx)
	if err != nil {
		return err
	}
	share, err := os.MkdirTemp("", "sdpnet-bench")
	if err != nil {
		return err
	}
	defer os.RemoveAll(share)

	g := guestJob{settings: s, Results: filepath.Join(share, "results.json")}
	if s.Profile != "" {
		g.Profile = filepath.Join(share, filepath.Base(s.Profile))
	}
	limit := runGrace // for booting
	for _, r := range rows {
		g.Rows = append(g.Rows, r.name)
		plan := r.plan(s)
		limit += time.Duration(plan.rounds*len(r.programs(s))) * (runGrace + 5*plan.time)
	}
	args, err := guestArgs(s.Ours, guestRole, g)
	if err != nil {
		return err
	}
	cpus, booting := "2", "a guest"
	if at == inPair {
		agentArgs, err := guestArgs(s.Ours, agentRole, guestJob{})
		if err != nil {
			return err
		}
		cpus, booting, args = "1", "two guests", []string{"--pair", shellCommand(agentArgs), shellCommand(args)}
	}
	runner := command(ctx, append([]string{
		filepath.Join(root, "conformance", "guest", "run"),
		"--cpus", cpus, "--share", share, "--timeout", strconv.Itoa(int(limit.Seconds())),
	}, args...)...)
	runner.Stdout, runner.Stderr = progress, progress
	runner.Cancel = func() error { return runner.Process.Signal(syscall.SIGTERM) } // lets it tidy up
	fmt.Fprintf(progress, "Booting %s for RDMA rows.\n", booting)
	if err := runner.Run(); err != nil {
		return fmt.Errorf("the guest: %w", err)
	}

	text, err := os.ReadFile(g.Results)
	if err != nil {
		return err
	}
	if err := json.Unmarshal(text, &all); err != nil || s.Profile == "" {
		return err
	}
	return copyProfiles(share, filepath.Dir(s.Profile))
}

// guestArgs turns address randomisation off for all that the role starts. QEMU knows code that it
// has translated only at the same address, so each run of a C tool would begin by having it translated again.
func guestArgs(b build, r role, g guestJob) ([]string, error) {
	args, err := childArgs(b, r, g)
	return append([]string{"setarch", "--addr-no-randomize"}, args...), err
}

// shellCommand returns a line for bash that runs args.
func shellCommand(args []string) string {
	line := "exec"
	for _, arg := range args {
		line += " '" + strings.ReplaceAll(arg, "'", `'\''`) + "'"
	}
	return line
}

func copyProfiles(from, to string) error {
	files, err := os.ReadDir(from)
	if err != nil {
		return err
	}
	for _, f := range files {
		if filepath.Ext(f.Name()) != ".pprof" {
			continue
		}
		if err := copyFile(filepath.Join(from, f.Name()), filepath.Join(to, f.Name())); err != nil {
			return err
		}
	}
	return nil
}

func isGuest() bool { return os.Getenv("SDP_TEST_GUEST") != "" }

func guestAddress() (netip.Addr, error) {
	addr, err := netip.ParseAddr(os.Getenv("SDP_TEST_ADDR"))
	if err != nil || !isGuest() {
		return addr, errors.New("this part of the benchmark runs only in a guest")
	}
	return addr, nil
}

// runAgent serves until the guest is stopped.
func runAgent() error {
	addr, err := guestAddress()
	if err != nil {
		return err
	}
	config := net.ListenConfig{KeepAlive: -1}
	ln, err := config.Listen(context.Background(), "tcp", netip.AddrPortFrom(addr, agentPort).String())
	if err != nil {
		return err
	}
	return serveAsAgent(context.Background(), ln)
}

func (g guestJob) run() (err error) {
	if g.RDMA, err = guestAddress(); err != nil {
		return err
	}
	if peer, err := netip.ParseAddr(os.Getenv("SDP_TEST_PEER")); err == nil {
		g.Agent = agent{netip.AddrPortFrom(peer, agentPort)}
		if err := g.Agent.await(context.Background()); err != nil {
			return err
		}
	}
	if g.CPUs, err = chooseCPUs(); err != nil {
		return err
	}
	rows := slices.DeleteFunc(allRows(), func(r row) bool { return !slices.Contains(g.Rows, r.name) })
	all := results{}
	all.measure(context.Background(), g.settings, rows, os.Stderr)
	text, err := json.Marshal(all)
	if err != nil {
		return err
	}
	return os.WriteFile(g.Results, text, 0o666)
}
