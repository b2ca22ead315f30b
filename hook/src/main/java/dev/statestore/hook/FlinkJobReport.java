package dev.statestore.hook;

import static dev.statestore.hook.Reflection.callChain;
import static dev.statestore.hook.Reflection.callForCollection;
import static dev.statestore.hook.Reflection.callMethod;
import static dev.statestore.hook.Status.quoteJson;

import java.util.Arrays;
import java.util.HashMap;
import java.util.HashSet;
import java.util.LinkedHashMap;
import java.util.Map;
import java.util.Set;
import java.util.StringJoiner;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.TimeoutException;

/** Formats a JobManager's part of the report for the operator. */
final class FlinkJobReport {
    /** Longer than the operator's timeout, which takes any error response to mean that there is no hook. */
    private static final long MAIN_THREAD_TIMEOUT_MS = 10_000;
    private static final long STOP_POLL_INTERVAL_MS = 50;

    private FlinkJobReport() {}

    static String formatFields() throws Exception {
        Map<FlinkJob, CompletableFuture<String>> reports = new LinkedHashMap<>();
        for (FlinkJob job : FlinkJob.JOBS) {
            CompletableFuture<String> report = new CompletableFuture<>();
            reports.put(job, report);
            job.scheduleAction(0, () -> {
                try {
                    report.complete(formatJob(job));
                } finally {
                    report.complete(null);
                }
            });
        }
        StringJoiner jobs = createArray();
        for (Map.Entry<FlinkJob, CompletableFuture<String>> report : reports.entrySet()) {
            String json = awaitReport(report.getKey(), report.getValue());
            if (json != null) {
                jobs.add(json);
            }
        }
        return "\"jobs\":" + jobs + ",\"jobProblems\":" + formatErrors();
    }

    /** Returns null if {@code job} stops first, because its main thread then discards the action. */
    private static String awaitReport(FlinkJob job, CompletableFuture<String> report) throws Exception {
        for (long waitedMs = 0; FlinkJob.JOBS.contains(job); waitedMs += STOP_POLL_INTERVAL_MS) {
            try {
                return report.get(STOP_POLL_INTERVAL_MS, TimeUnit.MILLISECONDS);
            } catch (TimeoutException timeout) {
                if (waitedMs >= MAIN_THREAD_TIMEOUT_MS) {
                    throw timeout;
                }
            }
        }
        return null;
    }

    /** Maps the id of each job whose routes are temporarily disabled to the error, even if the job is not running. */
    private static StringJoiner formatErrors() {
        StringJoiner errors = new StringJoiner(",", "{", "}");
        for (FlinkJob job : FlinkJob.JOBS) {
            String error = job.getError();
            if (error != null) {
                errors.add(quoteJson(job.id) + ":" + quoteJson(error));
            }
        }
        return errors;
    }

    /** Returns null unless the job is running. */
    private static String formatJob(FlinkJob job) throws ReflectiveOperationException {
        Object graph = job.findRunningGraph();
        if (graph == null) {
            return null;
        }
        Map<Object, Integer> vertexIndexes = new HashMap<>();
        StringJoiner vertices = createArray();
        for (Object vertex : (Iterable<?>) callMethod(graph, "getVerticesTopologically")) {
            Object vertexId = callMethod(vertex, "getJobVertexId");
            vertexIndexes.put(vertexId, vertexIndexes.size());
            StringJoiner operators = createArray();
            for (Object operator : callForCollection(vertex, "getOperatorIDs")) {
                operators.add(quoteJson(callChain(operator, "getGeneratedOperatorID").toString()));
            }
            vertices.add("{\"id\":" + quoteJson(vertexId.toString()) + ",\"operators\":" + operators + "}");
        }
        StringJoiner freeSlots = createArray();
        job.listFreeSlots().stream().filter(slot -> !slot.isReserve)
                .forEach(slot -> freeSlots.add(quoteJson(slot.worker)));
        Object checkpoint = job.findLatestCheckpoint();
        return "{\"id\":" + quoteJson(job.id)
                + ",\"vertices\":" + vertices
                + ",\"partitions\":" + formatPartitions(job, graph, vertexIndexes)
                + ",\"freeSlots\":" + freeSlots
                + ",\"hasSlotProfiles\":" + job.hasSlotProfiles()
                + ",\"isSuspended\":" + job.takeover.isSuspended()
                + ",\"checkpoint\":" + (checkpoint == null ? null : formatCheckpoint(checkpoint)) + "}";
    }

    /** Lists a partition's subtask index for each vertex, or -1 if it has no subtask of that vertex. */
    private static StringJoiner formatPartitions(FlinkJob job, Object graph, Map<Object, Integer> vertexIndexes)
            throws ReflectiveOperationException {
        Set<String> reserveAllocations = new HashSet<>();
        job.listSlots().stream().filter(slot -> slot.isReserve)
                .forEach(slot -> reserveAllocations.add(slot.allocation));
        StringJoiner partitions = createArray();
        for (FlinkPartition partition : FlinkPartition.fromExecutionGraph(graph)) {
            int[] subtasks = new int[vertexIndexes.size()];
            Arrays.fill(subtasks, -1);
            for (Object subtask : partition.subtasks) {
                subtasks[vertexIndexes.get(callMethod(subtask, "getJobVertexId"))] =
                        (Integer) callMethod(subtask, "getSubtaskIndex");
            }
            partitions.add("{\"allocation\":" + quoteJson(partition.allocation)
                    + ",\"worker\":" + quoteJson(partition.worker)
                    + ",\"isReserve\":" + reserveAllocations.contains(partition.allocation)
                    + ",\"subtasks\":" + Arrays.toString(subtasks) + "}");
        }
        return partitions;
    }

    private static String formatCheckpoint(Object checkpoint) throws ReflectiveOperationException {
        long ageMs = System.currentTimeMillis() - (Long) Reflection.getField(checkpoint, "completionTimestamp");
        return "{\"id\":" + callMethod(checkpoint, "getCheckpointID")
                + ",\"ageSeconds\":" + Math.max(0, ageMs / 1000) + "}";
    }

    private static StringJoiner createArray() {
        return new StringJoiner(",", "[", "]");
    }
}
