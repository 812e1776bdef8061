FROM python:3.11-slim AS build
WORKDIR /source
COPY . .
RUN python -m venv /opt/tokentape \
    && /opt/tokentape/bin/pip install --no-cache-dir --constraint constraints.txt '.[sensitive]'

FROM python:3.11-slim
COPY --from=build /opt/tokentape /opt/tokentape
# A new volume takes its owner and mode from the folder that it is mounted on.
RUN useradd --uid 10001 --create-home tokentape \
    && install -d -m 700 -o tokentape -g tokentape /data /exports
USER 10001
WORKDIR /data
ENV PATH=/opt/tokentape/bin:$PATH \
    HF_HOME=/data/huggingface \
    TOKENTAPE_DATA_DIR=/data \
    TOKENTAPE_HOST=0.0.0.0
VOLUME /data
EXPOSE 8400
ENTRYPOINT ["tokentape"]
CMD ["serve"]
