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
	pageName      = "performance.md"
	chartName     = "performance.svg"
	sizeChartName = "performance-sizes.svg"
)

// A block is a part of the page that is generated, between two marks.
type block struct{ begin, end string }

var (
	summaryBlock = block{"<!-- bench:summary -->", "<!-- bench:summary-end -->"}
	figuresBlock = block{"<!-- bench:begin -->", "<!-- bench:end -->"}
)

// write updates the page and its charts.
func (r report) write(dir string) error {
	files, figures := map[string]string{chartName: barChart(r.headlines())}, r.markdown()
	if svg := r.sizeChart(); svg != "" {
		files[sizeChartName] = svg
		figures += fmt.Sprintf("\n![%s](%s)\n", sizeChartTitle, sizeChartName)
	}
	page, err := updatedPage(dir, r.summary(), figures)
	if err != nil {
		return err
	}
	files[pageName] = page
	for name, text := range files {
		err = errors.Join(err, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o666))
	}
	return err
}

// updatedPage returns the page with new text in its blocks. If there is no page, it starts one.
func updatedPage(dir, summary, figures string) (string, error) {
	name := filepath.Join(dir, pageName)
	content, err := os.ReadFile(name)
	if errors.Is(err, fs.ErrNotExist) {
		content = fmt.Appendf(nil, "# Performance\n\n%s\n\n## Figures\n\n%s\n", summaryBlock.around(""), figuresBlock.around(""))
		_, err = os.Stat(dir)
	}
	if err != nil {
		return "", err
	}
	page, summaryErr := summaryBlock.replace(string(content), summary)
	page, figuresErr := figuresBlock.replace(page, figures)
	if err := cmp.Or(summaryErr, figuresErr); err != nil {
		return "", fmt.Errorf("%s %w", name, err)
	}
	return page, nil
}

func (b block) around(text string) string { return b.begin + "\n\n" + text + "\n" + b.end }

func (b block) replace(page, text string) (string, error) {
	before, rest, _ := strings.Cut(page, b.begin)
	_, after, found := strings.Cut(rest, b.end)
	if !found {
		return "", fmt.Errorf("needs the line %s and, after it, %s", b.begin, b.end)
	}
	return before + b.around(text) + after, nil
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
