package main

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"strings"
)

const (
	pageName  = "performance.md"
	chartName = "performance.svg"

	beginMark = "<!-- bench:begin -->"
	endMark   = "<!-- bench:end -->"
)

// write updates the page, and the chart if a size sweep ran.
func (r report) write(dir string) error {
	page, err := updatedPage(dir, r.markdown())
	if err != nil {
		return err
	}
	if svg := r.chart(); svg != "" {
		if err := os.WriteFile(filepath.Join(dir, chartName), []byte(svg), 0o666); err != nil {
			return err
		}
	}
	return os.WriteFile(filepath.Join(dir, pageName), []byte(page), 0o666)
}

// updatedPage returns the page with text between its markers. If there is no page, it starts one.
func updatedPage(dir, text string) (string, error) {
	name := filepath.Join(dir, pageName)
	page, err := os.ReadFile(name)
	if errors.Is(err, fs.ErrNotExist) {
		page = fmt.Appendf(nil, "# Performance\n\n%s\n%s\n\n![Latency and throughput against message size](%s)\n", beginMark, endMark, chartName)
		_, err = os.Stat(dir)
	}
	if err != nil {
		return "", err
	}
	before, rest, _ := strings.Cut(string(page), beginMark)
	_, after, found := strings.Cut(rest, endMark)
	if !found {
		return "", fmt.Errorf("%s needs the line %s and, after it, %s", name, beginMark, endMark)
	}
	return before + beginMark + "\n\n" + text + "\n" + endMark + after, nil
}

func describeMachine() string {
	// Whatever can't be read is left unnamed.
	cpuinfo, _ := os.ReadFile("/proc/cpuinfo")
	release, _ := os.ReadFile("/proc/sys/kernel/osrelease")
	var model, virtual string
	for line := range strings.Lines(string(cpuinfo)) {
		if key, value, _ := strings.Cut(line, ":"); strings.TrimSpace(key) == "model name" {
			model = strings.TrimSpace(value)
		}
	}
	if strings.Contains(string(cpuinfo), " hypervisor") {
		virtual = "virtual "
	}
	return fmt.Sprintf("%s (%d %sprocessors), Linux %s, %s",
		cmp.Or(model, runtime.GOARCH), runtime.NumCPU(), virtual, strings.TrimSpace(string(release)), runtime.Version())
}
