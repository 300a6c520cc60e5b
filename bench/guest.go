package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"syscall"
	"time"
)

// A guestJob holds the instructions for the copy of this program that runs in a guest.
type guestJob struct {
	settings
	Rows    []string
	Results string // a file in the shared folder
}

// measureInGuest boots one guest, with two processors, for all the rows.
func (all results) measureInGuest(ctx context.Context, s settings, rows []row, progress io.Writer) error {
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
	args, err := childArgs(s.Ours, guestRole, g)
	if err != nil {
		return err
	}
	runner := command(ctx, append([]string{
		filepath.Join(root, "conformance", "guest", "run"),
		"--cpus", "2", "--share", share, "--timeout", strconv.Itoa(int(limit.Seconds())),
	}, args...)...)
	runner.Stdout, runner.Stderr = progress, progress
	runner.Cancel = func() error { return runner.Process.Signal(syscall.SIGTERM) } // lets it tidy up
	fmt.Fprintln(progress, "Booting a guest for the RDMA rows.")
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

func (g guestJob) run() (err error) {
	if g.RDMA, err = netip.ParseAddr(os.Getenv("SDP_TEST_ADDR")); err != nil {
		return fmt.Errorf("SDP_TEST_ADDR: %w", err)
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
